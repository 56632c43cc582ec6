<dscl name="order">
  <variables>
    <variable name="customer"/><variable name="address"/><variable name="parcel"/>
  </variables>
  <composition>
    <invoke activityID="find-address" service="shop" operation="find_address">
      <parameter variable="customer"/><result variable="address"/>
    </invoke>
    <invoke activityID="ship" service="shop" operation="ship">
      <parameter variable="address"/><result variable="parcel"/>
      <exceptionHandler><retry backoff="200ms">1</retry></exceptionHandler>
    </invoke>
    <wait signal="delivered" timeout="7d"/>
  </composition>
</dscl>

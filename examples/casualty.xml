<!-- Treatment is chosen by ripple-down rules. A patient whom none covers waits for one to be added.
     Service "ward" has "treat". -->
<dscl name="casualty">
  <variables>
    <variable name="fever"><value type="boolean">false</value></variable>
    <variable name="wound"><value type="boolean">false</value></variable>
    <variable name="abdominal_pain"><value type="boolean">false</value></variable>
    <variable name="pregnant"><value type="boolean">false</value></variable>
    <variable name="rash"><value type="boolean">false</value></variable>
    <variable name="treatment"/>
  </variables>
  <composition>
    <rules activityID="choose">
      <rule test="fever"><assign variable="treatment">'fever'</assign></rule>
      <rule test="wound"><assign variable="treatment">'wound'</assign></rule>
      <rule test="abdominal_pain">
        <assign variable="treatment">'abdominal pain'</assign>
        <rule test="pregnant"><assign variable="treatment">'labour'</assign></rule>
      </rule>
    </rules>
    <invoke service="ward" operation="treat"><parameter variable="treatment"/></invoke>
  </composition>
</dscl>

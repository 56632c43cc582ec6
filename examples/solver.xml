<!-- Five things to do about a call that is likely to fail. Service "solver" has "solve". -->
<dscl name="solver">
  <variables>
    <variable name="sizes"><value type="json">[100, 200]</value></variable>
    <variable name="mode"><value type="string">fast</value></variable>
    <variable name="results"/>
  </variables>
  <composition>
    <checkpoint name="start"/>
    <loop over="sizes" as="size" collect="result" into="results">
      <assign variable="mode">'fast'</assign>
      <invoke activityID="solve" service="solver" operation="solve">
        <parameter variable="size"/>
        <parameter variable="mode"/>
        <result variable="result"/>
        <!-- 1. Continue, while the risk is low. -->
        <require before="$risk &lt; 0.2"/>
        <exceptionHandler on="constraint">
          <repeat n="3">
            <rule test="$error.kind = 'constraint'">
              <!-- 2. Checkpoint, and go on. -->
              <checkpoint name="risky"/><proceed/>
              <!-- 3. Migrate, if it is the endpoint. -->
              <rule test="$error.value.endpoint > 0.3"><migrate/><retry>1</retry></rule>
              <!-- 4. Adapt, if it is the parameters. -->
              <rule test="$error.value.parameters > 0.4 and mode = 'fast'">
                <assign variable="mode">'safe'</assign><retry>1</retry>
              </rule>
              <!-- 5. Backtrack and ask a person, if that is no help. -->
              <rule test="$error.value.parameters > 0.8"><rollback to="start"/></rule>
            </rule>
          </repeat>
          <skip/>
        </exceptionHandler>
        <exceptionHandler><retry>1</retry><skip/></exceptionHandler>
      </invoke>
    </loop>
  </composition>
</dscl>

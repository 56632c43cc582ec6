<!-- MathWorkflow2 of Ruan, Lu, Mohan, Fei and Zhang, with ports and channels: (a + b) + c - d.
     The alternatives 11, 101 and 502 are services. -->
<workflowSpec>
  <workflow name="AddTwoDouble" root="false">
    <workflowInterface>
      <inputPort name="a" type="double"/>
      <inputPort name="b" type="double"/>
      <outputPort name="result"/>
    </workflowInterface>
    <workflowBody mode="primitive">
      <TaskComponent taskType="WebService">
        <serviceName>Service1</serviceName>
        <operationName>AddTwoDouble</operationName>
      </TaskComponent>
      <ExceptionHandler>
        <SEQUENCE>
          <REPEAT N="2"><SEQUENCE><ALTERNATIVE>11</ALTERNATIVE><DELAY>100</DELAY></SEQUENCE></REPEAT>
          <ALTERNATIVE>101</ALTERNATIVE>
        </SEQUENCE>
      </ExceptionHandler>
    </workflowBody>
  </workflow>
  <workflow name="AddTwoNumber" root="false">
    <workflowInterface>
      <inputPort name="a" type="double"/>
      <inputPort name="b" type="double"/>
      <outputPort name="result"/>
    </workflowInterface>
    <workflowBody mode="primitive">
      <TaskComponent taskType="WebService">
        <serviceName>Service1</serviceName>
        <operationName>AddTwoNumber</operationName>
      </TaskComponent>
      <ExceptionHandler><RETRY>1</RETRY></ExceptionHandler>
    </workflowBody>
  </workflow>
  <workflow name="SubTwoNumber" root="false">
    <workflowInterface>
      <inputPort name="a" type="double"/>
      <inputPort name="b" type="double"/>
      <outputPort name="result"/>
    </workflowInterface>
    <workflowBody mode="primitive">
      <TaskComponent taskType="WebService">
        <serviceName>Service1</serviceName>
        <operationName>SubTwoNumber</operationName>
      </TaskComponent>
    </workflowBody>
  </workflow>
  <workflow name="addsubWSnested" root="false">
    <workflowInterface>
      <inputPort name="x" type="double"/>
      <inputPort name="y" type="double"/>
      <inputPort name="z" type="double"/>
      <outputPort name="result"/>
    </workflowInterface>
    <workflowBody mode="graph-based">
      <workflowInstance id="add" workflow="AddTwoNumber"/>
      <workflowInstance id="sub" workflow="SubTwoNumber"/>
      <dataChannel from="x" to="add.a"/>
      <dataChannel from="y" to="add.b"/>
      <dataChannel from="add.result" to="sub.a"/>
      <dataChannel from="z" to="sub.b"/>
      <dataChannel from="sub.result" to="result"/>
      <ExceptionHandler><SEQUENCE><DELAY>100</DELAY><ALTERNATIVE>502</ALTERNATIVE></SEQUENCE></ExceptionHandler>
    </workflowBody>
  </workflow>
  <workflow name="MathWorkflow2" root="true">
    <workflowInterface>
      <inputPort name="a" type="double" default="1"/>
      <inputPort name="b" type="double" default="2"/>
      <inputPort name="c" type="double" default="3"/>
      <inputPort name="d" type="double" default="4"/>
      <outputPort name="result"/>
    </workflowInterface>
    <workflowBody mode="graph-based">
      <workflowInstance id="sum" workflow="AddTwoDouble"/>
      <workflowInstance id="rest" workflow="addsubWSnested"/>
      <dataChannel from="a" to="sum.a"/>
      <dataChannel from="b" to="sum.b"/>
      <dataChannel from="sum.result" to="rest.x"/>
      <dataChannel from="c" to="rest.y"/>
      <dataChannel from="d" to="rest.z"/>
      <dataChannel from="rest.result" to="result"/>
    </workflowBody>
  </workflow>
</workflowSpec>

<dscl name="demo">
  <variables>
    <variable name="limit"><value type="double">80</value></variable>
  </variables>
  <streams>
    <cube name="heat" from="readings">
      <dimension levels="site sensor"/>
      <measure name="mean_f">round(avg(fahrenheit), 1)</measure>
      <measure name="readings">count(*)</measure>
    </cube>
  </streams>
  <composition>
    <pipeline activityID="watch" from="readings" to="minutes">
      <filter activityID="usable" where="status = 'ok'"/>
      <invoke activityID="convert" service="units" operation="to_celsius" timeout="5s">
        <exceptionHandler on="unavailable"><retry>1</retry></exceptionHandler>
      </invoke>
      <window activityID="per-minute" time="ts" size="1m" by="sensor" lateness="5s">
        <aggregate name="n">count(*)</aggregate>
        <aggregate name="mean">round(avg(celsius), 1)</aggregate>
      </window>
      <alert activityID="too-hot" name="too-hot" when="mean > $limit" by="sensor"
             time="window_start" message="{sensor} averages {mean} °C"/>
    </pipeline>
  </composition>
</dscl>

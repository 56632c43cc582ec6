<!-- Each payment once, with its customer and any refund within a day, scored by a model.
     On a live stream, one with no refund waits out that day.
     docs/reference/stages.md has the command that runs it on the made-up files beside it. -->
<dscl name="payments">
  <composition>
    <pipeline from="payments" to="scored">
      <dedupe by="payment_id" within="24h" time="ts"/>
      <lookup from="customers" on="customer_id=id" as="customer"/>
      <join with="refunds" on="payment_id" time="ts" within="24h" type="left" as="refund"/>
      <derive name="country">customer.country</derive>
      <derive name="refunded">coalesce(refund.amount, 0)</derive>
      <select columns="payment_id ts amount country refunded"/>
      <invoke service="risk" operation="score">
        <exceptionHandler on="unavailable timeout"><retry backoff="200ms">3</retry></exceptionHandler>
      </invoke>
    </pipeline>
  </composition>
</dscl>

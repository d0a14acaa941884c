import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.NullNode;
import java.io.File;
import java.util.LinkedHashMap;
import java.util.Map;
import org.openapitools.client.ApiClient;
import org.openapitools.client.ApiException;
import org.openapitools.client.api.*;
import org.openapitools.client.model.*;

/** Calls pdscore through a client from openapi-generator, and prints what it was told. */
public class Call {
  public static void main(String[] arguments) throws Exception {
    ApiClient client = new ApiClient();
    client.updateBaseUri(System.getenv("URL"));
    client.setRequestInterceptor(r -> r.header("Authorization", "Bearer " + System.getenv("KEY")));
    ScoresApi scores = new ScoresApi(client);
    DecisionsApi decisions = new DecisionsApi(client);
    MonitoringApi monitoring = new MonitoringApi(client);

    ObjectMapper json = client.getObjectMapper();
    JsonNode given = json.readTree(new File("applications.json"));
    Features plain = json.treeToValue(given.get("plain"), Features.class);
    Features nulls = json.treeToValue(given.get("nulls"), Features.class);
    keyed(nulls).replaceAll((name, value) -> value == null ? NullNode.getInstance() : value);
    Features bad = json.treeToValue(given.get("bad"), Features.class);
    Columns columns = json.treeToValue(given.get("columns"), Columns.class);
    String retry = given.get("retry").asText();
    Pricing costs = new Pricing(new CostPricing().costFalseNegative(5e4).costFalsePositive(5.0));
    Pricing loan = new Pricing(new LoanPricing().exposure(20_000.0).lgd(0.45).profit(1_200.0));
    Pricing threshold = new Pricing(new ThresholdPricing().threshold(1.0));

    Map<String, Object> answers = new LinkedHashMap<>();
    var explained = new ScoreRequest().features(plain).explain(true);
    answers.put("score", scores.score(explained.termStructure(given.get("curves").asBoolean())));
    answers.put("nulls", scores.score(new ScoreRequest().features(nulls)));
    try {
      scores.score(new ScoreRequest().features(bad));
    } catch (ApiException error) {
      answers.put("refused", json.readValue(error.getResponseBody(), ProblemDetails.class));
    }
    ScoreBatchRequest batch = new ScoreBatchRequest();
    for (Features one : new Features[] {plain, bad, nulls}) {
      batch.addApplicationsItem(new ScoreRequest().features(one));
    }
    answers.put("batch", scores.scoreBatch(batch));
    answers.put("table", scores.scoreTable(new TableRequest().columns(columns)));

    DecisionRequest request = new DecisionRequest().applicationId("A-17").features(plain);
    DecisionResponse first = decisions.decide(request.pricing(costs), retry);
    answers.put("costs", first);
    answers.put("retried", decisions.decide(request, retry));
    answers.put("loan", decisions.decide(request.pricing(loan), null));
    answers.put("threshold", decisions.decide(request.pricing(threshold), null));
    DecisionBatchRequest priced = new DecisionBatchRequest()
        .addApplicationsItem(new DecisionRequest().features(plain).pricing(loan))
        .addApplicationsItem(new DecisionRequest().features(bad).pricing(loan));
    answers.put("decisions", decisions.decideBatch(priced, null));

    OutcomeReport report = new OutcomeReport()
        .id(first.getId())
        .outcome(OutcomeReport.OutcomeEnum.PERFORMING)
        .date(decisions.getDecision(first.getId()).getDecidedAt().toLocalDate());
    answers.put("outcomes", monitoring.reportOutcomes(new OutcomesRequest().addOutcomesItem(report)));
    answers.put("stored", decisions.getDecision(first.getId()));
    answers.put("monitoring", monitoring.getMonitoring(null, null, null));
    answers.put("model", new ServiceApi(client).getModel());
    System.out.write(json.writeValueAsBytes(answers));
    System.out.flush();
  }

  /** The fields that are set by key, which only some models have. */
  @SuppressWarnings("unchecked")
  static Map<String, Object> keyed(Features features) throws Exception {
    try {
      var getter = Features.class.getMethod("getAdditionalProperties");
      return (Map<String, Object>) getter.invoke(features);
    } catch (NoSuchMethodException none) {
      return new LinkedHashMap<>();
    }
  }
}

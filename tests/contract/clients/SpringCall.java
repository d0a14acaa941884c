import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.Map;
import org.openapitools.model.*;

/** Sends the models that openapi-generator writes for Spring, and prints what it was told. */
public class SpringCall {
  static final ObjectMapper json =
      new ObjectMapper().configure(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES, false);

  public static void main(String[] arguments) throws Exception {
    Features features =
        json.treeToValue(json.readTree(new File("applications.json")).get("nulls"), Features.class);
    System.out.println(json.writeValueAsString(Map.of(
        "score", post("/v1/score", new ScoreRequest(features), ScoreResponse.class),
        "costs", decide(features, new CostPricing().costFalseNegative(5e4).costFalsePositive(5.0)),
        "loan", decide(features, new LoanPricing().exposure(20_000.0).lgd(0.45).profit(1_200.0)),
        "threshold", decide(features, new ThresholdPricing().threshold(1.0)))));
  }

  static DecisionResponse decide(Features features, Pricing pricing) throws Exception {
    return post("/v1/decisions", new DecisionRequest(features, pricing), DecisionResponse.class);
  }

  static <T> T post(String path, Object body, Class<T> answer) throws Exception {
    HttpRequest request = HttpRequest.newBuilder(new URI(System.getenv("URL") + path))
        .header("Authorization", "Bearer " + System.getenv("KEY"))
        .header("Content-Type", "application/json")
        .POST(HttpRequest.BodyPublishers.ofString(json.writeValueAsString(body)))
        .build();
    var response = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
    if (response.statusCode() != 200) throw new IllegalStateException(response.body());
    return json.readValue(response.body(), answer);
  }
}

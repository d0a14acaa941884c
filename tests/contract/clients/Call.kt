// Sends the models that openapi-generator's Kotlin client has, and prints what it was told.
import com.fasterxml.jackson.annotation.JsonInclude
import com.fasterxml.jackson.databind.DeserializationFeature
import com.fasterxml.jackson.databind.ObjectMapper
import java.io.File
import java.net.URI
import java.net.http.HttpClient
import java.net.http.HttpRequest
import java.net.http.HttpResponse
import org.openapitools.client.models.*

val json: ObjectMapper = ObjectMapper()
    .setSerializationInclusion(JsonInclude.Include.ALWAYS)
    .configure(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES, false)

inline fun <reified T> post(path: String, body: Any): T {
    val request = HttpRequest.newBuilder(URI(System.getenv("URL") + path))
        .header("Authorization", "Bearer " + System.getenv("KEY"))
        .header("Content-Type", "application/json")
        .POST(HttpRequest.BodyPublishers.ofString(json.writeValueAsString(body)))
    val response = HttpClient.newHttpClient().send(request.build(), HttpResponse.BodyHandlers.ofString())
    check(response.statusCode() == 200) { response.body() }
    return json.readValue(response.body(), T::class.java)
}

fun main() {
    val features = json.treeToValue(json.readTree(File("applications.json"))["nulls"], Features::class.java)
    fun decide(pricing: Pricing) =
        post<DecisionResponse>("/v1/decisions", DecisionRequest(features = features, pricing = pricing))
    val answers = mapOf(
        "score" to post<ScoreResponse>("/v1/score", ScoreRequest(features = features)),
        "costs" to decide(Pricing(costFalseNegative = 5e4, costFalsePositive = 5.0)),
        "loan" to decide(Pricing(exposure = 20_000.0, lgd = 0.45, profit = 1_200.0)),
        "threshold" to decide(Pricing(threshold = 1.0)),
    )
    println(json.writeValueAsString(answers))
}

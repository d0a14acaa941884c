// Calls pdscore through openapi-fetch, and prints what it was told.
import createClient from "openapi-fetch";
import { bad, columns, curves, nulls, plain, retry } from "./applications.js";
import type { components, paths } from "./pdscore.js";

type Schemas = components["schemas"];

const client = createClient<paths>({
  baseUrl: process.env.URL,
  headers: { Authorization: `Bearer ${process.env.KEY}` },
});
const costs = { cost_false_negative: 50_000, cost_false_positive: 5 };
const loan = { exposure: 20_000, lgd: 0.45, profit: 1_200 };

// @ts-expect-error Every field is required.
const incomplete: Schemas["Features"] = {};
// @ts-expect-error A loan's terms include its profit.
const unpriced: Schemas["Pricing"] = { exposure: 20_000, lgd: 0.45 };

async function ok<T>(call: Promise<{ data?: T; error?: Schemas["ProblemDetails"] }>): Promise<T> {
  const { data, error } = await call;
  if (data === undefined) throw new Error(error?.detail);
  return data;
}

function decided(pricing: Schemas["Pricing"], key?: string) {
  const body = { features: plain, pricing, application_id: "A-17" };
  return ok(client.POST("/v1/decisions", { body, params: { header: { "Idempotency-Key": key } } }));
}

const first = await decided(costs, retry);
const stored = () => ok(client.GET("/v1/decisions/{id}", { params: { path: { id: first.id } } }));
const date = (await stored()).decided_at.slice(0, 10);
const scores = [plain, bad, nulls].map((features) => ({ features }));
const decisions = [plain, bad].map((features) => ({ features, pricing: loan }));
const answers = {
  score: await ok(
    client.POST("/v1/score", { body: { features: plain, explain: true, term_structure: curves } }),
  ),
  nulls: await ok(client.POST("/v1/score", { body: { features: nulls } })),
  refused: (await client.POST("/v1/score", { body: { features: bad } })).error,
  batch: await ok(client.POST("/v1/score/batch", { body: { applications: scores } })),
  table: await ok(client.POST("/v1/score/table", { body: { columns } })),
  costs: first,
  retried: await decided(costs, retry),
  loan: await decided(loan),
  threshold: await decided({ threshold: 1 }),
  decisions: await ok(client.POST("/v1/decisions/batch", { body: { applications: decisions } })),
  outcomes: await ok(
    client.POST("/v1/outcomes", {
      body: { outcomes: [{ id: first.id, outcome: "performing", date }] },
    }),
  ),
  stored: await stored(),
  monitoring: await ok(client.GET("/v1/monitoring")),
  model: await ok(client.GET("/v1/model")),
};
console.log(JSON.stringify(answers));

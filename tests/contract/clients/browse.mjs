// Uses /docs as a newcomer would, and prints what happened. SCREENSHOTS may name a folder.
import { chromium } from "playwright-core";

const { URL: service, KEY: key, CHROMIUM: executablePath, SCREENSHOTS: folder } = process.env;
const browser = await chromium.launch({
  executablePath,
  args: ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"],
});
const page = await browser.newPage({ viewport: { width: 1200, height: 900 } });
page.setDefaultTimeout(120_000);
const errors = [];
page.on("request", (request) => {
  const url = request.url();
  if (!url.startsWith(service) && !/^(data|blob):/.test(url)) errors.push(`asked for ${url}`);
});
page.on("pageerror", (error) => errors.push(error.message));
page.on("dialog", (dialog) => errors.push("ran a script from the spec") && dialog.dismiss());
page.on("console", (line) => {
  // Until it has the key, the page is refused the typed spec.
  if (line.type() === "error" && !line.text().includes("401")) errors.push(line.text());
});
const screenshot = (name) => folder && page.screenshot({ path: `${folder}/${name}.png` });

async function open(operation) {
  const route = page.locator(`.opblock[id$="-${operation}"]`);
  if (!(await route.getAttribute("class")).includes("is-open")) {
    await route.locator(".opblock-summary-control").click();
  }
  await route.getByRole("button", { name: "Execute" }).waitFor();
  return route;
}

async function authorize(secret) {
  await page.locator(".modal-ux input").fill(secret);
  await page.locator(".modal-ux button[type=submit]").click();
}

// A route is opened before the key is given, so its body starts as the generic spec's example.
await page.goto(service);
await open("score");
await screenshot("before");
await page.getByRole("button", { name: "Authorize", exact: true }).click();
await authorize("wrong");
await page.getByText("did not accept this key").first().waitFor();
const wrongKeyAuthorized = (await page.getByText("Authorized", { exact: true }).count()) > 0;
await screenshot("wrong-key");
await authorize(key);
await page.getByText("Typed to version").waitFor();
await page.getByText("Authorized", { exact: true }).waitFor();
await screenshot("authorized");
await page.locator(".modal-ux .close-modal").click();

// One of the routes that take a decision's id is open before there is a decision.
await open("overrideDecision");
const answers = {};
for (const operation of process.argv.slice(2)) {
  const route = await open(operation);
  await route.getByRole("button", { name: "Execute" }).click();
  const shown = route.locator(".live-responses-table tbody");
  const status = await shown.locator(".response-col_status").innerText();
  const body = JSON.parse(await shown.locator(".highlight-code code").innerText());
  const idInput = route.locator("tr[data-param-name=id] input");
  const shownId = (await idInput.count()) ? await idInput.inputValue() : null;
  answers[operation] = { status, body, shownId, url: await route.locator(".request-url pre").innerText() };
  await screenshot(operation);
  await route.locator(".opblock-summary-control").click();
}
await browser.close();
console.log(JSON.stringify({ wrongKeyAuthorized, answers, errors }));

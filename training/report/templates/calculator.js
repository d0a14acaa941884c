"use strict";
// Prices the bands of calculator.py as scoring/pricing.py and scoring/cash_flows.py price loans.
const form = document.getElementById("calculator");
const result = document.getElementById("typed-strategy");
const data = JSON.parse(form.dataset.calculator);

const createFormatter = (options) => (value) =>
  value === null ? "–" : value.toLocaleString("en-US", options).replace("-", "−");
const createPercentFormatter = (digits) =>
  createFormatter({ style: "percent", minimumFractionDigits: digits });
const formatPd = createPercentFormatter(2);
const formatAmount = createFormatter({
  maximumSignificantDigits: 3, maximumFractionDigits: 0, roundingPriority: "morePrecision",
});
const FORMATTERS = {
  approval_rate: createPercentFormatter(1), points: createFormatter({ maximumFractionDigits: 0 }),
  cut_off: formatPd, mean_pd: formatPd, default_rate: formatPd,
  expected_profit: formatAmount, realised_profit: formatAmount,
};

function computeAnnuityProfit(band, { amount, term_months, annual_rate, lgd, discount_rate, cost }) {
  const rate = Math.max(annual_rate / 12, 1e-14);
  const computeAnnuityFactor = (months) => -Math.expm1(-months * Math.log1p(rate)) / rate;
  const instalment = amount / computeAnnuityFactor(term_months);
  let survival = 1, profit = -amount - cost;
  for (let month = 1; month <= term_months; month++) {
    const defaulted = band.default_ppm[month - 1] / 1e6, prepaid = band.prepayment_ppm[month - 1] / 1e6;
    const payments = survival - defaulted + prepaid * computeAnnuityFactor(term_months - month)
      + defaulted * (1 - lgd) * computeAnnuityFactor(term_months - month + 1);
    profit += instalment * payments / (1 + discount_rate / 12) ** month;
    survival -= defaulted + prepaid;
  }
  return profit;
}

// Returns the bands to price, their expected and realised profit per loan, and a note; or an error.
function buildPricing(kind, terms) {
  if (kind === "annuity") {
    const { bands, rows } = data.terms.find(({ months }) => months >= terms.term_months);
    const note = data.has_term_field ? `Only the ${formatAmount(rows)} applications with this term are priced.` : "";
    return { bands, note, computeProfits: (band) => [computeAnnuityProfit(band, terms), null] };
  }
  const [loss, gain] = kind === "costs"
    ? [terms.cost_false_negative, terms.cost_false_positive] : [terms.exposure * terms.lgd, terms.profit];
  if (!loss && !gain) return { error: "A default and a lost loan cannot both cost nothing." };
  return {
    bands: data.bands,
    note: gain < 0 ? "" : `A loan breaks even at a PD of ${formatPd(gain / (gain + loss))}, the threshold that a decision would use.`,
    computeProfits: (band) => [band.mean_pd, band.default_rate].map((pd) => (1 - pd) * gain - pd * loss),
  };
}

// Returns a row for declining everyone, and one for each band's cut-off.
function computeRows({ bands, computeProfits }) {
  let share = 0, pds = 0, defaults = 0, expected = 0, realised = 0;
  const rows = bands.map((band) => {
    const profits = computeProfits(band);
    share += band.share;
    pds += band.share * band.mean_pd;
    defaults += band.share * band.default_rate;
    expected += band.share * profits[0];
    realised = profits[1] === null ? null : realised + band.share * profits[1];
    return {
      cut_off: band.cut_off, points: band.points, approval_rate: share, mean_pd: pds / share,
      default_rate: defaults / share, expected_profit: expected, realised_profit: realised,
    };
  });
  const empty = { cut_off: 0, points: null, approval_rate: 0, mean_pd: null, default_rate: null };
  return [{ ...empty, expected_profit: 0, realised_profit: realised && 0 }, ...rows];
}

function drawPlot(svg, rows, best) {
  const lines = [...svg.querySelectorAll("polyline")];
  const values = lines.flatMap((line) => rows.map((row) => row[line.dataset.key] ?? 0));
  const min = Math.min(...values), max = Math.max(...values), range = max - min || 1;
  const magnitude = 10 ** Math.floor(Math.log10(range / 4));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= range / 4);
  const first = Math.floor(min / step), count = Math.ceil(max / step) - first || 1;
  const toX = (row) => 46 + 294 * row.approval_rate, toY = (value) => 190 - 166 * (value / step - first) / count;
  const formatTick = createFormatter({ style: svg.dataset.style, notation: "compact", maximumSignificantDigits: 3 });
  svg.querySelectorAll(".tick").forEach((tick, index) => {
    const value = (first + index) * step;
    tick.setAttribute("transform", `translate(0 ${toY(value)})`);
    tick.style.display = index > count ? "none" : "";
    tick.lastElementChild.textContent = formatTick(value);
  });
  for (const line of lines) {
    const { key } = line.dataset, known = rows.filter((row) => row[key] !== null);
    line.setAttribute("points", known.map((row) => [toX(row), toY(row[key])]).join(" "));
    line.parentNode.style.display = known.length ? "" : "none";
  }
  svg.querySelector(".best").setAttribute("transform", `translate(${toX(best)})`);
}

function fillCells(parent, row) {
  for (const cell of parent.querySelectorAll("[data-key]")) {
    cell.textContent = FORMATTERS[cell.dataset.key](row[cell.dataset.key]);
  }
}

function showStrategy(pricing, inputs) {
  const rows = computeRows(pricing);
  const findMax = (getValue) => rows.reduce((a, b) => (getValue(b) >= getValue(a) ? b : a));
  const best = findMax((row) => row.expected_profit);
  const listed = JSON.parse(form.dataset.percents).map(
    (percent) => findMax((row) => -Math.abs(row.approval_rate - percent / 100)));
  const typed = inputs.map((input) => `${input.labels[0].firstChild.data.trim()}: ${input.value || 0}.`);
  const advice = best === rows[0] ? "No cut-off makes a profit." : best === rows.at(-1) ? "Approving everyone earns most." : "";
  result.querySelector("p").textContent = [...typed, pricing.note, advice].join(" ");
  fillCells(result.querySelector(".tiles"), best);
  for (const svg of result.querySelectorAll("svg")) drawPlot(svg, rows, best);
  result.querySelector("tbody").replaceChildren(
    ...rows.filter((row) => row === best || listed.includes(row)).map((row) => {
      const element = result.querySelector("template").content.firstElementChild.cloneNode(true);
      fillCells(element, row);
      element.classList.toggle("marked", row === best);
      if (row === best) element.cells[0].append(" (best)");
      return element;
    }));
}

function updateStrategy(isTyped) {
  const kind = form.elements.kind.value;
  for (const fieldset of form.querySelectorAll("fieldset")) fieldset.hidden = fieldset.name !== kind;
  const inputs = [...form.elements[kind].elements], invalid = inputs.filter((input) => !input.validity.valid);
  const wrong = invalid.find((input) => input.value || input.validity.badInput);
  const terms = Object.fromEntries(inputs.map((input) => [input.name, input.value / input.dataset.factor]));
  const pricing = isTyped && !invalid.length ? buildPricing(kind, terms) : {};
  form.querySelector("output").value = wrong
    ? `${wrong.labels[0].firstChild.data.trim()}: ${wrong.validationMessage}` : pricing.error ?? "";
  result.hidden = !pricing.bands;
  document.getElementById("given-strategy").hidden = !result.hidden;
  if (pricing.bands) showStrategy(pricing, inputs);
}

form.addEventListener("input", () => updateStrategy(true));
form.addEventListener("submit", (event) => event.preventDefault());
form.querySelector("button").addEventListener("click", () => {
  form.reset();
  updateStrategy(false);
});
form.hidden = false;
updateStrategy(false);

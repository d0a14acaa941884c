// Lists what is clipped, overprinted, too small or out of reach in the page inside the iframe.
const SMALLEST_TEXT = 7;

function corners(text) {
  // A text's box is taller than its glyphs, which fill about the middle seven tenths.
  const {x, y, width, height} = text.getBBox(), matrix = text.getScreenCTM();
  return [[0, 0.15], [1, 0.15], [1, 0.85], [0, 0.85]].map(
    ([across, down]) => new DOMPoint(x + across * width, y + down * height).matrixTransform(matrix));
}

function overlap(first, second) {
  // Two rectangles, tilted or not, are apart if some side of one separates them.
  return [first, second].every(box => [1, 3].every(corner => {
    const along = point => point.x * (box[corner].x - box[0].x) + point.y * (box[corner].y - box[0].y);
    const [a, b] = [first.map(along), second.map(along)];
    return Math.max(...a) > Math.min(...b) && Math.max(...b) > Math.min(...a);
  }));
}

function* plotProblems(svg, name) {
  const frame = svg.getBoundingClientRect();
  const texts = [...svg.querySelectorAll("text")].filter(text => text.textContent.trim() && text.getBoundingClientRect().width);
  const boxes = texts.map(corners);
  for (const [index, text] of texts.entries()) {
    const said = `${name}: "${text.textContent.trim()}"`, matrix = text.getScreenCTM();
    const outside = ({x, y}) => x < frame.left - 1 || x > frame.right + 1 || y < frame.top - 1 || y > frame.bottom + 1;
    if (boxes[index].some(outside)) yield `${said} is clipped`;
    const size = parseFloat(getComputedStyle(text).fontSize) * Math.hypot(matrix.a, matrix.b);
    if (size < SMALLEST_TEXT) yield `${said} is too small`;
    for (let other = 0; other < index; other++) {
      if (overlap(boxes[index], boxes[other])) yield `${said} overprints "${texts[other].textContent.trim()}"`;
    }
  }
}

function* pageProblems(page) {
  for (const details of page.querySelectorAll("details")) details.open = true;
  const root = page.documentElement, start = element => element.textContent.trim().replace(/\s+/g, " ").slice(0, 50);
  if (root.scrollWidth > root.clientWidth) yield "the page is wider than the window";
  for (const element of page.querySelectorAll("main :not(svg, svg *)")) {
    if (!element.clientWidth || element.scrollWidth <= element.clientWidth + 1) continue;
    const scrolls = getComputedStyle(element).overflowX === "auto";
    const hasCue = getComputedStyle(element, "::before").content.includes("Scroll");
    if (!(scrolls && hasCue)) yield `${element.localName} overflows with no cue: ${start(element)}`;
  }
  for (const link of page.querySelectorAll("a[href^='#']")) {
    if (!page.getElementById(link.getAttribute("href").slice(1))) yield `the link ${start(link)} leads nowhere`;
  }
  for (const svg of page.querySelectorAll("svg")) yield* plotProblems(svg, svg.ariaLabel);
  for (const image of page.querySelectorAll("img")) {
    // An image's text cannot be measured, so a copy is drawn at the same size.
    const bytes = Uint8Array.from(atob(image.src.split(",")[1]), character => character.charCodeAt(0));
    const parsed = new DOMParser().parseFromString(new TextDecoder().decode(bytes), "image/svg+xml");
    const svg = document.body.appendChild(parsed.documentElement);
    Object.assign(svg.style, {width: `${image.width}px`, height: `${image.height}px`});
    yield* plotProblems(svg, image.alt);
  }
  const nav = page.querySelector("nav");
  page.defaultView.scrollTo(0, root.scrollHeight);
  if (nav?.offsetHeight && nav.getBoundingClientRect().top < 0) yield "the links scroll out of reach";
}

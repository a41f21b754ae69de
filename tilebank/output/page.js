// Sorts, filters and saves a page's tables, and enlarges and saves its pictures. The page is complete without this.
"use strict";

const FORMULA = new RegExp(`^(?:${document.currentScript.dataset.formula})`);
const MISSING = ["", "\u2013"];
const FILTER_FROM_ROWS = 4;
// A number alone, or before its interval or unit: 1,204 or < 0.001 or 0.83 (0.79 to 0.87).
const NUMBER = /^([<>≤≥]?)\s*([-+]?(?:\d[\d,]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)(?=$|[\s%])/i;
const alphabet = new Intl.Collator("en", { numeric: true });

const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};
const button = (onclick, ...children) => element("button", { type: "button", onclick }, ...children);
const tools = (...children) => element("div", { className: "tools" }, ...children);
const textOf = (cell) => (cell.dataset.value ?? cell.textContent).trim();
const nameOf = (node) => node.closest("[data-name]")?.dataset.name || "table";
const download = (href, name) => element("a", { href, download: name }).click();

// A number, and on which side of it the value lies. Null for text.
function numberOf(text) {
  const found = NUMBER.exec(text.replace("\u2212", "-"));
  return found && [Number(found[2].replaceAll(",", "")), { "<": -1, ">": 1 }[found[1]] ?? 0];
}

// A first click puts the largest numbers or the first names on top, a second turns that round, and a third undoes it.
function sort(table, header, written) {
  const rows = written.map((row) => ({ row, text: textOf(row.cells[header.cellIndex]) }));
  const known = rows.filter(({ text }) => !MISSING.includes(text));
  const numeric = header.classList.contains("t") ? false : known.every((each) => (each.number = numberOf(each.text)));
  const turns = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
  const order = turns[turns.indexOf(header.getAttribute("aria-sort")) + 1];
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  if (!order) return table.tBodies[0].append(...written);
  header.setAttribute("aria-sort", order);
  const compare = (a, b) =>
    numeric ? a.number[0] - b.number[0] || a.number[1] - b.number[1] : alphabet.compare(a.text, b.text);
  known.sort((a, b) => (order === "ascending" ? compare(a, b) : compare(b, a)));
  const missing = rows.filter(({ text }) => MISSING.includes(text));
  table.tBodies[0].append(...[...known, ...missing].map(({ row }) => row));
}

// Keep the rows that hold every word.
function filter(rows, query, status) {
  const words = query.toLowerCase().split(/\s+/);
  let kept = 0;
  for (const row of rows) {
    const text = [...row.querySelectorAll("td:not(.image)")].map((cell) => cell.textContent).join(" ").toLowerCase();
    kept += !row.classList.toggle("filtered", !words.every((word) => text.includes(word)));
  }
  status.textContent = kept < rows.length ? `${kept} of ${rows.length} shown` : "";
}

function csvField(cell) {
  let text = textOf(cell);
  if (cell.matches("td") && text === "\u2013") text = "";
  if (cell.matches("td.n")) text = text.replace(/(?<=\d),(?=\d{3})/g, "");
  return `"${(FORMULA.test(text) ? "\u0027" + text : text).replaceAll("\u0022", "\u0022\u0022")}"`;
}

// The rows as they are shown. The byte-order mark tells spreadsheets the encoding.
function saveTable(table) {
  const rows = [...table.rows].filter((row) => !row.classList.contains("filtered"));
  const lines = rows.map((row) => [...row.querySelectorAll("th:not(.image), td:not(.image)")].map(csvField).join(","));
  const file = new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" });
  download(URL.createObjectURL(file), `${nameOf(table)}.csv`);
}

function savePicture(picture) {
  const { src } = picture.querySelector("img");
  download(src, `${nameOf(picture)}.${/^data:image\/(\w+)/.exec(src)[1]}`);
}

function enlarge(picture) {
  const image = picture.querySelector("img");
  const large = element("div", { className: "picture" }, ...picture.cloneNode(true).childNodes);
  const fitting = `min(100vw - 6rem, (100vh - 8rem) * ${image.naturalWidth / image.naturalHeight})`;
  large.style.width = `max(${fitting}, ${Math.min(1.25 * image.width, image.naturalWidth)}px)`;
  const close = button(() => dialog.close(), "Close");
  const bar = tools(element("span", {}, image.alt), button(() => savePicture(picture), "Save picture"), close);
  const dialog = element("dialog", { ariaLabel: image.alt, onclose: () => dialog.remove() }, bar, large);
  dialog.onclick = (event) => bar.contains(event.target) || dialog.close();
  document.body.append(dialog);
  dialog.showModal();
  close.focus();
}

for (const table of document.querySelectorAll(".rows > table")) {
  const rows = [...table.tBodies[0].rows];
  const save = button(() => saveTable(table), "Save as CSV");
  for (const header of rows.length > 1 ? table.querySelectorAll("th:not(.image)") : []) {
    header.append(button(() => sort(table, header, rows), ...header.childNodes));
    header.lastChild.title = "Sort";
  }
  if (rows.length < FILTER_FROM_ROWS) {
    table.parentNode.after(tools(save));
    continue;
  }
  const status = element("span", { role: "status" });
  const oninput = (event) => filter(rows, event.target.value, status);
  const search = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows", oninput });
  table.parentNode.before(tools(search, save, status));
}

for (const picture of document.querySelectorAll(".picture")) {
  Object.assign(picture, { role: "button", tabIndex: 0, title: "Enlarge", onclick: () => enlarge(picture) });
  picture.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    enlarge(picture);
  };
  picture.closest(".chart")?.append(tools(button(() => savePicture(picture), "Save figure")));
}

// For the browsers that neither print a folded part nor open it for a link.
let folded = [];
addEventListener("beforeprint", () => {
  folded = [...document.querySelectorAll("details:not([open])")];
  for (const part of folded) part.open = true;
});
addEventListener("afterprint", () => folded.forEach((part) => (part.open = false)));
addEventListener("hashchange", () => {
  document.getElementById(location.hash.slice(1))?.closest("details")?.setAttribute("open", "");
});

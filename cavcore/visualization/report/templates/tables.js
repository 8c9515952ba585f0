// Sorts a table by the header that is clicked, and keeps the rows that have every word typed.
// Both are kept in the history entry, as are the open sections, so that Back restores them.
const normalizeText = (text) => text.toLowerCase().replaceAll("−", "-").replace(/(?<=\d),(?=\d)/g, "");
const collator = new Intl.Collator(undefined, { numeric: true });
const state = { listings: {}, open: {}, ...history.state };

function saveState() {
  try {
    history.replaceState(state, "");
  } catch {
    // A sandboxed frame has no history, and the tables work without it.
  }
}

function readEntries(body) {
  const entries = [];
  for (const row of body.rows) {
    const cells = [...row.cells].map((cell) => normalizeText(cell.textContent.trim()));
    if (!row.classList.contains("note")) entries.push({ rows: [], cells, text: "" });
    entries.at(-1).rows.push(row);
    entries.at(-1).text += ` ${cells.join(" ")}`;
  }
  return entries;
}

document.querySelectorAll("details").forEach((details, index) => {
  details.open = state.open[index] ?? details.open;
  details.addEventListener("toggle", () => {
    state.open[index] = details.open;
    saveState();
  });
});

document.querySelectorAll(".listing").forEach((listing, index) => {
  const body = listing.querySelector("tbody");
  const headers = [...listing.querySelectorAll("th")];
  const [filter, count] = listing.querySelectorAll("input, output");
  const entries = readEntries(body);
  const view = (state.listings[index] ??= {});

  function filterRows() {
    const words = normalizeText(view.filter).split(/\s+/);
    for (const { rows, text } of entries) {
      const isHidden = !words.every((word) => text.includes(word));
      for (const row of rows) row.hidden = isHidden;
    }
    count.value = `${entries.filter(({ rows }) => !rows[0].hidden).length} of ${entries.length} rows`;
  }

  function sortRows() {
    const { column, sign } = view;
    const compareNumbers = (a, b) => isNaN(a) - isNaN(b) || sign * (a - b) || 0; // empty cells go last
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const isNumber = headers[column].classList.contains("n");
    for (const entry of entries) entry.key = isNumber ? parseFloat(entry.cells[column]) : entry.cells[column];
    entries.sort((a, b) => (isNumber ? compareNumbers(a.key, b.key) : sign * collator.compare(a.key, b.key)));
    body.replaceChildren();
    for (const { rows } of entries) body.append(...rows);
  }

  filter.addEventListener("input", () => {
    view.filter = filter.value;
    filterRows();
    saveState();
  });
  headers.forEach((header, column) => header.addEventListener("click", () => {
    Object.assign(view, { column, sign: header.ariaSort === "ascending" ? -1 : 1 });
    sortRows();
    saveState();
  }));
  if (view.column in headers) sortRows();
  if (view.filter) {
    filter.value = view.filter;
    filterRows();
  }
});

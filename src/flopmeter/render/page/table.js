for (const section of document.querySelectorAll("[data-table]")) {
  const body = section.querySelector("tbody");
  const rows = [...body.rows];
  const headers = [...section.querySelectorAll("th")];

  section.querySelector("input").addEventListener("input", (event) => {
    const words = event.target.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const names = [...row.querySelectorAll("td:not(.number)")].map((cell) => cell.textContent.toLowerCase());
      row.hidden = !words.every((word) => names.some((name) => name.includes(word)));
    }
    const shown = rows.filter((row) => !row.hidden).length;
    section.querySelector("[role=status]").textContent = shown < rows.length ? `${shown} of ${rows.length} rows` : "";
  });

  headers.forEach((header, column) => {
    header.querySelector("button").addEventListener("click", () => {
      const isNumber = header.classList.contains("number");
      const before = header.getAttribute("aria-sort");
      const descends = before ? before === "ascending" : isNumber;
      for (const other of headers) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", descends ? "descending" : "ascending");
      const compare = isNumber
        ? (a, b) => a.dataset.order - b.dataset.order
        : (a, b) => a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
      body.append(...rows.sort((a, b) => compare(a.cells[column], b.cells[column]) * (descends ? -1 : 1)));
    });
  });
}

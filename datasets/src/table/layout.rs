//! Finds the separator, the header and the rows of a CSV file.

use csv::{ReaderBuilder, StringRecord, Trim};

/// The comma is last, and loses a tie: in a file of one column it is a decimal mark.
const SEPARATORS: [u8; 4] = *b";\t|,";
/// The header is looked for among so many rows.
const TITLE_ROWS: usize = 100;

pub(super) enum Header {
    /// The first row that has these names.
    Having(Vec<String>),
    /// The file has none.
    Given(Vec<String>),
}

#[derive(Clone)]
pub(super) struct Cells {
    pub names: Vec<String>,
    pub separator: u8,
    /// The line that each row starts in.
    pub lines: Vec<usize>,
    /// All cells, row by row.
    values: StringRecord,
}

pub(super) fn same_name(a: &str, b: &str) -> bool {
    a.trim().to_lowercase() == b.trim().to_lowercase()
}

/// The rows that are not empty.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut reader = ReaderBuilder::new();
    reader.has_headers(false).flexible(true).trim(Trim::All).delimiter(separator);
    let records = reader.from_reader(text.as_bytes()).into_records();
    records.map(|row| row.expect("text in memory is always read")).filter(|row| width(row) > 0)
}

/// The number of cells up to the last that is not empty.
fn width(row: &StringRecord) -> usize {
    row.len() - row.iter().rev().take_while(|cell| cell.is_empty()).count()
}

impl Header {
    /// With this separator: the names of the columns, and how many rows come before the data.
    fn find(&self, text: &str, separator: u8) -> Option<(Vec<String>, usize)> {
        let mut rows = rows(text, separator).take(TITLE_ROWS).enumerate();
        match self {
            Self::Given(names) => {
                let (_, first) = rows.next()?;
                (width(&first)..=first.len()).contains(&names.len()).then(|| (names.clone(), 0))
            }
            Self::Having(names) => {
                let has_all = |row: &StringRecord| {
                    let cells: std::collections::HashSet<_> =
                        row.iter().map(str::to_lowercase).collect();
                    names.iter().all(|name| cells.contains(&name.trim().to_lowercase()))
                };
                let mut candidates = rows.filter(|(_, row)| has_all(row));
                let first = candidates.next()?;
                // A title may be just the name of a column.
                let is_title = first.1.iter().filter(|cell| !cell.is_empty()).count() == 1;
                let (at, row) =
                    candidates.find(|(_, row)| is_title && width(row) > 1).unwrap_or(first);
                Some((row.iter().take(width(&row)).map(String::from).collect(), at + 1))
            }
        }
    }
}

impl Cells {
    pub fn parse(text: &str, header: &Header) -> Result<Self, String> {
        let found = SEPARATORS.iter().rev().filter_map(|&at| Some((at, header.find(text, at)?)));
        let (separator, (names, skipped)) =
            found.max_by_key(|(_, (names, _))| names.len()).ok_or_else(|| {
                let start = text.trim_start().lines().next().unwrap_or_default();
                match header {
                    Header::Having(names) => format!(
                        "none of its first {TITLE_ROWS} rows has all of the names {names:?}. It \
                         starts with \"{start:.100}\""
                    ),
                    Header::Given(names) => format!(
                        "its first row \"{start:.100}\" does not have {} cells",
                        names.len()
                    ),
                }
            })?;
        let mut cells = Self { names, separator, lines: Vec::new(), values: StringRecord::new() };
        let (mut line, mut counted, mut last) = (1, 0, 0);
        for row in rows(text, separator).skip(skipped) {
            // The reader's position lies before the empty lines that it skipped.
            let start = row.position().map_or(0, |position| position.byte() as usize);
            last = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
            line += line_ends(&text[counted..last]);
            counted = last;
            let count = cells.names.len();
            if !(width(&row)..=row.len()).contains(&count) {
                let found = if row.len() < count { row.len() } else { width(&row) };
                return Err(format!(
                    "line {line} has {found} cells, and there are {count} columns. The file is \
                     cut short, or a quote is missing"
                ));
            }
            cells.values.extend(row.iter().take(count));
            cells.lines.push(line);
        }
        if ends_in_quotes(&text[last..], separator) {
            return Err(format!(
                "a quote in line {line} is never closed, or the file is cut short"
            ));
        }
        if cells.lines.is_empty() { Err("it has no rows of data".into()) } else { Ok(cells) }
    }

    pub fn get(&self, row: usize, column: usize) -> &str {
        &self.values[row * self.names.len() + column]
    }

    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.values.iter()
    }
}

fn line_ends(text: &str) -> usize {
    text.matches(['\r', '\n']).count() - text.matches("\r\n").count()
}

/// The reader takes all that follows an open quote for one cell, so a row after it would be too.
fn ends_in_quotes(last_row: &str, separator: u8) -> bool {
    rows(&format!("{last_row}\nend"), separator)
        .last()
        .is_some_and(|row| &row[0] != "end" || row.len() > 1)
}

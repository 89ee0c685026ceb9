//! Finds the separator, the header and the rows of a CSV file.

use csv::{ReaderBuilder, StringRecord};
use unicode_normalization::UnicodeNormalization;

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

/// A name without what is often only a way to type it: letter case, the composition of accents, the
/// width of letters, and a full stop at its end.
pub(super) fn folded(name: &str) -> String {
    name.trim().trim_end_matches('.').nfkc().flat_map(char::to_lowercase).collect()
}

/// The rows that are not empty, each with the offset that it starts at. A lone `""` is a row: so a
/// missing value is written in a file of one column.
fn rows(
    text: &str,
    separator: u8,
    has_quotes: bool,
) -> impl Iterator<Item = (usize, StringRecord)> {
    let mut reader = ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(separator).quoting(has_quotes);
    reader.from_reader(text.as_bytes()).into_records().filter_map(|row| {
        let row = row.expect("text in memory is always read");
        // The reader's position lies before the empty lines that it skipped.
        let rest = text[row.position()?.byte() as usize..].trim_start_matches(['\r', '\n']);
        (width(&row) > 0 || (row.len() == 1 && rest.starts_with('"')))
            .then_some((text.len() - rest.len(), row))
    })
}

/// The offset of the first cell that starts with a quote and does not end with one. The reader
/// would take the rows after it for part of that cell.
fn stray_quote(text: &str, separator: u8) -> Option<usize> {
    let (ends, mut rest) = ([char::from(separator), '\r', '\n'], text);
    let last = text.rfind('"')?;
    while text.len() - rest.len() <= last {
        let (start, mut is_quoted) = (text.len() - rest.len(), false);
        // A doubled quote looks like the end of one quoted stretch and the start of the next.
        while let Some(inside) = rest.strip_prefix('"') {
            let Some((_, after)) = inside.split_once('"') else { return Some(start) };
            (rest, is_quoted) = (after, true);
        }
        let (cell, after) = rest.split_once(ends).unwrap_or((rest, ""));
        if is_quoted && !cell.trim().is_empty() {
            return Some(start);
        }
        rest = after;
    }
    None
}

/// The number of cells up to the last that is not empty.
fn width(row: &StringRecord) -> usize {
    row.len() - row.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

impl Header {
    /// With this separator: the names of the columns, and how many rows come before the data.
    fn find(&self, text: &str, separator: u8) -> Option<(Vec<String>, usize)> {
        let mut rows = rows(text, separator, true).map(|(_, row)| row).take(TITLE_ROWS).enumerate();
        match self {
            Self::Given(names) => {
                let (_, first) = rows.next()?;
                (width(&first)..=first.len()).contains(&names.len()).then(|| (names.clone(), 0))
            }
            Self::Having(names) => {
                let has_all = |row: &StringRecord| {
                    let cells: std::collections::HashSet<_> = row.iter().map(folded).collect();
                    names.iter().all(|name| cells.contains(&folded(name)))
                };
                let mut candidates = rows.filter(|(_, row)| has_all(row));
                let first = candidates.next()?;
                // A title may be just the name of a column.
                let is_title = width(&first.1) == 1;
                let (at, row) =
                    candidates.find(|(_, row)| is_title && width(row) > 1).unwrap_or(first);
                Some((
                    row.iter().take(width(&row)).map(|name| name.trim().into()).collect(),
                    at + 1,
                ))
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
        let first = rows(text, separator, true).nth(skipped).map_or(text.len(), |(start, _)| start);
        let (data, count) = (&text[first..], names.len());
        let (mut line, mut counted) = (1 + line_ends(&text[..first]), 0);
        // Files with tabs often have no quoting, and then their quotes are text.
        let stray = stray_quote(data, separator);
        if let Some(at) = stray.filter(|_| separator != b'\t') {
            let line = line + line_ends(&data[..at]);
            return Err(format!(
                "a quote in line {line} is never closed, or not at the end of its cell"
            ));
        }
        let mut cells = Self { names, separator, lines: Vec::new(), values: StringRecord::new() };
        for (start, row) in rows(data, separator, stray.is_none()) {
            line += line_ends(&data[counted..start]);
            counted = start;
            if !(width(&row)..=row.len()).contains(&count) {
                let found = if row.len() < count { row.len() } else { width(&row) };
                return Err(format!(
                    "line {line} has {found} cells, and there are {count} columns"
                ));
            }
            if separator == b'\t'
                && row.iter().any(|cell| cell.contains('\t') && cell.contains('\n'))
            {
                return Err(format!(
                    "a quote in line {line} may be text, or may join several lines"
                ));
            }
            cells.values.extend(row.iter().take(count));
            cells.lines.push(line);
        }
        if cells.lines.is_empty() { Err("it has no rows of data".into()) } else { Ok(cells) }
    }

    pub fn get(&self, row: usize, column: usize) -> &str {
        self.values[row * self.names.len() + column].trim()
    }

    pub fn column(&self, column: usize) -> impl Iterator<Item = &str> {
        (0..self.lines.len()).map(move |row| self.get(row, column))
    }
}

fn line_ends(text: &str) -> usize {
    let count = |end| text.bytes().filter(|&byte| byte == end).count();
    match count(b'\r') {
        0 => count(b'\n'),
        returns => returns + count(b'\n') - text.matches("\r\n").count(),
    }
}

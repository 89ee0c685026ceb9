//! Numbers as spreadsheets write them, with either decimal mark.

use super::layout::Cells;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Point,
    Comma,
}

const MARKS: [Mark; 2] = [Mark::Point, Mark::Comma];
const MISSING: [&str; 6] = ["", "na", "n/a", "#n/a", "nan", "null"];

/// The value of a cell, unless it is missing. Without a mark, both must give the same.
pub(super) fn read(cell: &str, mark: Option<Mark>) -> Result<Option<f64>, &'static str> {
    let is = |word: &str| cell.eq_ignore_ascii_case(word);
    if let Some(value) = mark.and_then(|mark| parse(cell, mark)) {
        return Ok(Some(value));
    }
    match MARKS.map(|mark| parse(cell, mark)) {
        [Some(point), Some(comma)] if point == comma => Ok(Some(point)),
        [Some(_), Some(_)] => {
            Err("has a decimal mark or groups its thousands: say which, with `decimal_comma`")
        }
        [Some(_), None] | [None, Some(_)] => {
            Err("has another decimal mark than the rest of its column")
        }
        _ if MISSING.into_iter().any(is) => Ok(None),
        _ if is("true") || is("false") => Ok(Some(f64::from(is("true")))),
        _ => Err("is not a number"),
    }
}

/// The mark of each of the columns that are read together: that of its first cell which can be read
/// in only one way, or else the one that all others show. Between commas, `1.234` is a decimal.
pub(super) fn marks(cells: &Cells, columns: &[usize]) -> Vec<Option<Mark>> {
    let shown = |cell: &str| match cell
        .contains(['.', ','])
        .then(|| MARKS.map(|mark| parse(cell, mark)))?
    {
        [Some(_), None] => Some(Mark::Point),
        [None, Some(_)] => Some(Mark::Comma),
        _ => None,
    };
    let own: Vec<_> = columns.iter().map(|&column| cells.column(column).find_map(shown)).collect();
    let first = own.iter().copied().flatten().next();
    let common = first.filter(|first| own.iter().flatten().all(|mark| mark == first));
    let is_plain = |column| {
        cells.separator == b','
            && first.is_none()
            && !cells.column(column).any(|cell| cell.contains(','))
    };
    let mark = |(own, &column): (Option<_>, _)| {
        own.or(common).or_else(|| is_plain(column).then_some(Mark::Point))
    };
    own.iter().copied().zip(columns).map(mark).collect()
}

fn parse(cell: &str, mark: Mark) -> Option<f64> {
    let (decimal, other) = if mark == Mark::Point { ('.', ',') } else { (',', '.') };
    let finite = |text: &str| text.parse().ok().filter(|value: &f64| value.is_finite());
    if let Some(plain) = finite(cell).filter(|_| mark == Mark::Point || !cell.contains('.')) {
        return Some(plain);
    }
    if let Some(share) = cell.strip_suffix('%').filter(|share| !share.ends_with('%')) {
        return finite(&format!("{}e-2", parse(share.trim_end(), mark)?));
    }
    let (sign, digits) =
        cell.strip_prefix(['-', '\u{2212}']).map_or(("", cell), |digits| ("-", digits));
    let (whole, fraction) = digits.split_once(decimal).unwrap_or((digits, ""));
    let is_gap = |c: char| c == other || c.is_whitespace() || c == '\'' || c == '\u{2019}';
    if !whole.contains(is_gap) {
        return finite(&[sign, whole, if whole == digits { "" } else { "." }, fraction].concat());
    }
    let groups: Vec<_> = whole.trim_start_matches('+').split(is_gap).collect();
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3)
        && groups
            .iter()
            .chain([&fraction])
            .all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
    finite(&[sign, &groups.concat(), ".", fraction].concat()).filter(|_| is_grouped)
}

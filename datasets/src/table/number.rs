//! Numbers as spreadsheets write them, with either decimal mark.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Point,
    Comma,
}

const MISSING: [&str; 6] = ["", "na", "n/a", "#n/a", "nan", "null"];

/// The value of a cell, unless it is missing. `mark` is asked only where it matters.
pub(super) fn read(
    cell: &str,
    mark: impl Fn() -> Option<Mark>,
) -> Result<Option<f64>, &'static str> {
    let is = |word: &str| cell.eq_ignore_ascii_case(word);
    match [Mark::Point, Mark::Comma].map(|mark| parse(cell, mark)) {
        [Some(point), Some(comma)] if point != comma => match mark() {
            Some(mark) => Ok(Some(if mark == Mark::Point { point } else { comma })),
            None => {
                Err("has a decimal mark or groups its thousands: say which, with `decimal_comma`")
            }
        },
        [Some(value), _] | [_, Some(value)] => Ok(Some(value)),
        _ if MISSING.into_iter().any(is) => Ok(None),
        _ if is("true") || is("false") => Ok(Some(f64::from(is("true")))),
        _ => Err("is not a number"),
    }
}

/// The mark of the cells that can be read in only one way, if they agree. With none of those,
/// commas between the cells show that the mark is a point, unless a cell such as `1,234` leaves it
/// open.
pub(super) fn shown_mark<'a>(cells: impl Iterator<Item = &'a str>, separator: u8) -> Option<Mark> {
    let (mut has_point, mut has_comma, mut has_doubtful_comma) = (false, false, false);
    for cell in cells.filter(|cell| cell.contains(['.', ','])) {
        match [Mark::Point, Mark::Comma].map(|mark| parse(cell, mark).is_some()) {
            [true, false] => has_point = true,
            [false, true] => has_comma = true,
            [both, _] => has_doubtful_comma |= both && cell.contains(','),
        }
    }
    match (has_point, has_comma) {
        (true, false) => Some(Mark::Point),
        (false, true) => Some(Mark::Comma),
        (false, false) if separator == b',' && !has_doubtful_comma => Some(Mark::Point),
        _ => None,
    }
}

fn parse(cell: &str, mark: Mark) -> Option<f64> {
    let (decimal, other) = if mark == Mark::Point { ('.', ',') } else { (',', '.') };
    let finite = |text: &str| text.parse().ok().filter(|value: &f64| value.is_finite());
    if cell.bytes().all(|byte| byte.is_ascii_digit()) {
        return finite(cell);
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

//! Slurm's compressed lists of nodes, such as `n[001,007-015],h2`.

/// The first node of a list. Nothing is expanded, so a long range costs nothing.
pub(crate) fn first(list: &str) -> Option<String> {
    let (mut name, mut rest) = (String::new(), list.trim());
    loop {
        let end = rest.find([',', '[']).unwrap_or(rest.len());
        name += &rest[..end];
        let Some(ranges) = rest[end..].strip_prefix('[') else { break };
        let (ranges, after) = ranges.split_once(']')?;
        let number = ranges.split([',', '-']).next()?;
        if number.is_empty() || !number.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        name += number;
        rest = after;
    }
    (!name.is_empty() && !name.contains(']')).then_some(name)
}

#[test]
fn the_first_node_is_the_one_that_scontrol_shows_first() {
    for (list, expected) in [
        ("n[001,007-015],h2", Some("n001")),
        ("a-1,b[2-3]", Some("a-1")),
        ("rack[2-3]-gpu[08-11].ib", Some("rack2-gpu08.ib")),
        ("solo", Some("solo")),
        ("n[1-", None),
        ("n[]", None),
        ("", None),
    ] {
        assert_eq!(first(list).as_deref(), expected, "{list}");
    }
}

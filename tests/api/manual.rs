//! Checks that the manual keeps up with the source.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// Those under a folder, without tests, relative to the root.
fn files(folder: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let (root, mut found) = (Path::new(env!("CARGO_MANIFEST_DIR")), Vec::new());
    for entry in root.join(&folder).read_dir().unwrap() {
        let path = folder.as_ref().join(entry.unwrap().file_name());
        if root.join(&path).is_dir() && !path.ends_with("tests") {
            found.extend(files(path, extension));
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    found
}

/// The libraries and the command, with the lines of each long string joined.
fn source() -> String {
    let crates = ["core", "datasets", "distributed", "models", "nn", "optim", "train"];
    let all: String = crates.iter().flat_map(|folder| files(folder, "rs")).map(read).collect();
    all.split("\\\n").map(str::trim_start).collect()
}

#[test]
fn every_page_is_listed_and_its_rust_is_run() {
    let (readme, facade) = (read("README.md"), read("src/lib.rs"));
    for page in files("docs", "md") {
        let (text, name) = (read(&page), page.display());
        assert!(readme.contains(&format!("({name})")), "the README lacks {name}");
        assert!(
            !text.contains("```rust") || facade.contains(&format!("../{name}")),
            "{name} is not run"
        );
        assert!(!text.contains("```rust,"), "{name} has a block that is not run");
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for page in files("docs", "md").into_iter().chain(["README.md".into()]) {
        let text = read(&page);
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, place) = link.split_once('#').unwrap_or((link, ""));
            let target =
                read(if file.is_empty() { page.clone() } else { page.with_file_name(file) });
            let mut headings = target.lines().filter(|line| line.starts_with('#'));
            assert!(
                place.is_empty() || headings.any(|line| anchor(line) == place),
                "{link} in {page:?}"
            );
        }
    }
}

#[test]
fn the_settings_are_those_of_the_source() {
    let variables = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_uppercase() && c != '_');
        words
            .filter(|word| word.starts_with("GRADLO_") && word.len() > 7)
            .map(String::from)
            .collect()
    };
    let page = read("docs/settings.md");
    assert_eq!(variables(&source()), variables(&page));
    for option in read("core/src/runtime/options.rs").split("pub fn ").skip(1) {
        let name = option.split_once('(').unwrap().0;
        assert!(page.contains(&format!("`{name}`")), "the option {name} is missing");
    }
}

#[test]
fn the_messages_of_the_page_of_errors_exist() {
    let (source, page) = (source(), read("docs/errors.md"));
    let cells = page.lines().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
    let quoted: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert_eq!(Vec::from_iter(quoted.iter().filter(|words| !source.contains(**words))), [&""; 0]);
    assert!(quoted.len() > 400);
}

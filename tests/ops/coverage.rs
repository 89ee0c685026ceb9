//! Finds the public operations in the source, and checks that none lacks a test or a line of docs.

use std::collections::BTreeSet;
use std::path::Path;

use crate::check::JAX;
use crate::table::ROWS;

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The public functions of a file, its public types' methods, and the rows of its tables of them.
fn operations(source: &str, exported: &BTreeSet<&str>) -> Vec<String> {
    let (mut found, mut block) = (Vec::new(), "");
    for line in source.lines() {
        if line.starts_with(char::is_alphabetic) {
            block = line;
        }
        let is_public = |name: &str| name == "Tensor" || exported.contains(name);
        let is_row = line.starts_with("    ") && line[4..].starts_with(char::is_lowercase);
        let names = match (line.trim_start().strip_prefix("pub fn "), line.split_once(':')) {
            (Some(rest), _) if block == line => {
                words(rest).take(1).filter(|name| is_public(name)).collect()
            }
            (Some(rest), _) if block.starts_with("impl") && words(block).any(is_public) => {
                words(rest).take(1).collect()
            }
            (_, Some((head, _))) if is_row && block.ends_with("! {") => {
                words(head.split('(').next().unwrap()).collect()
            }
            _ if block.starts_with("pub trait Collectives") => line
                .strip_prefix("    fn ")
                .into_iter()
                .flat_map(|rest| words(rest).take(1))
                .collect(),
            _ => Vec::new(),
        };
        found.extend(names.into_iter().map(String::from));
    }
    found
}

/// What a test calls: a word before a bracket, or one that is handed to `reduced!`.
fn called(source: &str) -> BTreeSet<&str> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let calls = code.flat_map(|line| match line.split_once("reduced!") {
        Some((_, names)) => words(names).collect::<Vec<_>>(),
        None => {
            let heads = line.match_indices('(').chain(line.match_indices("::<"));
            heads.filter_map(|(at, _)| words(&line[..at]).last()).collect()
        }
    });
    calls.collect()
}

#[test]
fn every_public_operation_is_tested_and_in_the_manual() {
    let (facade, manual) = (read("src/lib.rs"), read("docs/operations.md"));
    let exported = words(facade.split_once("\npub use").unwrap().1).chain(["dense"]).collect();
    let (mut count, mut missing) = (0, Vec::new());
    for file in
        std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("core/src/ops")).unwrap()
    {
        let path = file.unwrap().path();
        // Collectives need several devices, and have a table of their own.
        let is_collective = path.ends_with("collective.rs") || path.ends_with("exchange.rs");
        let tests =
            read(if is_collective { "tests/api/collectives.rs" } else { "tests/ops/table.rs" });
        for name in operations(&read(&path), &exported) {
            count += 1;
            missing.extend((!called(&tests).contains(&*name)).then(|| format!("a test of {name}")));
            let plain = name.trim_end_matches("_along").trim_end_matches("_over");
            let is_listed = words(&manual).any(|word| word == name || word == plain);
            missing.extend((!is_listed).then(|| format!("{name} in docs/operations.md")));
        }
    }
    assert_eq!(missing, [""; 0]);
    assert!(count > 160, "only {count} operations were found");
}

#[test]
fn the_table_and_the_references_have_the_same_rows() {
    let rows = BTreeSet::from_iter(ROWS.iter().map(|row| row.0));
    assert_eq!(rows, JAX.as_object().unwrap().keys().map(String::as_str).collect());
}

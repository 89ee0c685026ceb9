//! CSV as programs and spreadsheets save it.

use gradlo::datasets::Table;

use crate::{assert_error, folder};

fn read(bytes: impl AsRef<[u8]>, name: &str) -> gradlo::Result<Table> {
    Table::read(folder(&[("data.csv", bytes.as_ref())]).path().join("data.csv"), [name])
}

fn column(text: &str) -> gradlo::Result<Vec<f32>> {
    read(text, "x")?.numbers(["x"])?.to_vec()
}

#[test]
fn every_dialect_gives_the_same_table() {
    let clean = "size,share,kind\n1234.5,0.25,grün\n-2,1e-2,\"a, b\"\n";
    let utf16: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let dialects = [
        clean.into(),
        clean.replace('\n', "\r"),
        format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n")),
        "sep=;\nSize;Share;KIND\n1.234,5;25 %;grün\n\u{2212}2;0,01;a, b\n".into(),
        "size\tshare\tkind\t\n1 234,5\t0,25\tgrün\t\n-2\t1%\ta, b\t\n".into(),
        "Kind,,\nOur plants,,\n,,\n size , share ,kind\n\n\"1,234.5\", .25 , \
         grün\n,,\n-2,0.01,\"a, b\"\n\n"
            .into(),
        "|size|share|kind\n0|1'234.5|0.25|grün\n1|-2.0|0.01|a, b\n".into(),
    ];
    for bytes in dialects.map(String::into_bytes).into_iter().chain([utf16]) {
        let (table, text) = (read(&bytes, "kind").unwrap(), String::from_utf8_lossy(&bytes));
        let numbers = table.numbers(table.except(["kind"]).unwrap()).unwrap();
        assert_eq!(
            numbers.to_array::<[[f32; 2]; 2]>().unwrap(),
            [[1234.5, 0.25], [-2.0, 0.01]],
            "{text}"
        );
        let classes = table.distinct("kind").unwrap();
        assert_eq!(classes, ["a, b", "grün"]);
        assert_eq!(table.labels("kind", &classes).unwrap().to_vec::<i32>().unwrap(), [1, 0]);
    }
}

#[test]
fn a_mark_that_the_file_does_not_show_is_asked_for() {
    assert_eq!(column("x,y\n1.234,1\n").unwrap(), [1.234]);
    let both = read("x;y\n1.234;0,5\n", "x").unwrap().numbers(["x", "y"]).unwrap();
    assert_eq!(both.to_vec::<f32>().unwrap(), [1234.0, 0.5]);
    // A column that is not read as numbers shows nothing.
    assert_eq!(column("x,tags\n1.234,\"1,2\"\n").unwrap(), [1.234]);
    assert_error(column("x\n1,5\n2.5\n"), &["line 3", "another decimal mark"]);
    assert_error(
        read("x\n1,5\n", "x").unwrap().decimal_comma(false).numbers(["x"]),
        &["another decimal mark"],
    );
    assert_eq!(column("x\n1,5\nTRUE\n").unwrap(), [1.5, 1.0]);
    for unclear in ["x;y\n1.234;1\n", "x,y\n\"1,234\",1\n", "x;day\n1.234;24.12\n"] {
        assert_error(column(unclear), &["data.csv", "line 2", "decimal_comma"]);
    }
    let told = read("x;y\n1.234;1\n", "x").unwrap().decimal_comma(true);
    assert_eq!(told.integers("x").unwrap().to_vec::<i32>().unwrap(), [1234]);
}

#[test]
fn what_is_wrong_is_named_with_its_line() {
    assert_error(
        column("x,y\r\n\r\n1,\"two\r\nlines\"\r\n$5,2\r\n"),
        &["line 5", "column \"x\"", "\"$5\" is not a number"],
    );
    assert_error(column("x,y\n1,2\n,3\n"), &["line 3", "has no value"]);
    assert_error(column("x,y\n1,2\n3"), &["line 3 has 1 cells"]);
    assert_error(column("x,y\n1,2,5\n"), &["line 2 has 3 cells"]);
    assert_error(column("x,y\n1,\"open\n2,b\n"), &["line 2 is never closed"]);
    assert_error(column("x,y\n1e60,1\n"), &["too large"]);
    assert_error(column("x,y\n"), &["no rows"]);
    assert_error(column("x,x\n1,2\n"), &["2 columns named \"x\""]);
    assert_error(column("a,b\n1,2\n"), &["[\"x\"]", "\"a,b\""]);
    assert_error(read(b"x\ngr\xfcn\n", "x"), &["UTF-8"]);
    assert_error(read("x\n1.5\n", "x").unwrap().integers("x"), &["no whole number"]);
    let filled = read("x,y\nNA,1\n,1\n", "x").unwrap().missing(-1.0).numbers(["x"]).unwrap();
    assert_eq!(filled.to_vec::<f32>().unwrap(), [-1.0, -1.0]);
}

#[test]
fn classes_that_differ_in_case_need_a_list() {
    let table = read("x\ncat\nCat\ndog\n", "x").unwrap();
    assert_error(table.distinct("x"), &["line 3", "\"cat\""]);
    let labels =
        |classes: &[&str]| table.labels("x", classes).and_then(|labels| labels.to_vec::<i32>());
    assert_eq!(labels(&["DOG", "cat"]).unwrap(), [1, 1, 0]);
    assert_eq!(labels(&["Cat", "cat", "dog"]).unwrap(), [1, 0, 2]);
    assert_error(labels(&["cat"]), &["line 4"]);
    assert_error(read("x\ngrün\ngru\u{308}n.\n", "x").unwrap().distinct("x"), &["line 3"]);
    assert_eq!(read("x\n10\n9\n", "x").unwrap().distinct("x").unwrap(), ["9", "10"]);
}

#[test]
fn a_file_without_a_header_keeps_its_first_row() {
    let folder = folder(&[("data.csv", b"1,5;2\n3;4\n")]);
    let table = Table::read_without_header(folder.path().join("data.csv"), ["a", "b"]).unwrap();
    assert_eq!(table.numbers(["b", "a"]).unwrap().to_vec::<f32>().unwrap(), [2.0, 1.5, 4.0, 3.0]);
}

#[test]
fn no_row_is_lost_to_a_quote_a_gap_or_a_value_like_the_header() {
    let texts = |text: &str| read(text, "x").and_then(|table| Ok(table.texts("x")?.join("|")));
    assert_eq!(
        texts("x\ty\n\"great\t1\nawful\t0\nhe said \"no\t0\n").unwrap(),
        "\"great|awful|he said \"no"
    );
    assert_eq!(texts("x\ty\n\"a \"\"b\"\"\"\t1\n").unwrap(), "a \"b\"");
    assert_error(texts("x\ty\n\"great\t1\nfilm\"\t0\n"), &["line 2", "may be text"]);
    assert_error(texts("x,y\nfine,1\n\"great,1\nhe said \"no,0\n"), &["line 3", "quote"]);
    assert_eq!(texts(",x\n0,a\n1,x\n2,b\n").unwrap(), "a|x|b");
    assert_eq!(texts("x\n1\n\"\"\n\n3\n").unwrap(), "1||3");
    assert_error(read("x\n1\n1.0\n", "x").unwrap().distinct("x"), &["line 3"]);
}

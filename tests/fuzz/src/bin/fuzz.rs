//! Has libFuzzer drive the parser that `PARSER` names. Start it with `tests/fuzz/run`.

#![no_main]

use std::sync::LazyLock;

use gradlo_fuzz::{PARSERS, Parser, is_refusal};

static PARSER: LazyLock<Parser> = LazyLock::new(|| {
    let abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !is_refusal(panic.payload()) {
            abort(panic);
        }
    }));
    let name = std::env::var("PARSER").expect("PARSER is set");
    PARSERS.iter().find(|parser| parser.0 == name).expect("PARSER names a parser").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    PARSER(input);
});

//! Catches a panic together with the file that it blames.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
    static BLAMED: Cell<String> = const { Cell::new(String::new()) };
}

/// The result of `body`, or else its panic's message and place.
pub fn caught<T>(body: impl FnOnce() -> T) -> Result<T, (String, String)> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let default = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| match IS_CATCHING.get() {
            true => BLAMED.set(panic.location().unwrap().to_string()),
            false => default(panic),
        }));
    });
    IS_CATCHING.set(true);
    let result = catch_unwind(AssertUnwindSafe(body));
    IS_CATCHING.set(false);
    result.map_err(|panic| {
        let text = panic.downcast_ref::<&str>().map(ToString::to_string);
        (text.or(panic.downcast_ref().cloned()).unwrap(), BLAMED.take())
    })
}

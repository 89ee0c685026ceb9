//! Runs the example on a tiny model, from a stand-in for the hub.

use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use gradlo::Weights;
use serde_json::json;

#[path = "../../../tests/support/server.rs"]
mod server;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/references/models/llama");
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// The model's tokens as letters.
fn letters(name: &str) -> String {
    let stored = Weights::open(Path::new(MODEL).join("expected.safetensors")).unwrap();
    stored
        .get(name)
        .unwrap()
        .to_vec::<i64>()
        .unwrap()
        .into_iter()
        .map(|token| char::from(b'a' + token as u8))
        .collect()
}

fn file(name: &str) -> Option<Vec<u8>> {
    let vocabulary: serde_json::Map<_, _> =
        ('a'..='w').zip(0..).map(|(letter, id)| (letter.into(), json!(id))).collect();
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    let tokenizer =
        json!({"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model});
    if name == "tokenizer.json" {
        Some(tokenizer.to_string().into())
    } else {
        std::fs::read(Path::new(MODEL).join(name)).ok()
    }
}

fn generate(cache: &Path, hub: &str, model: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    command.args(["--model", model, "--prompt", &letters("prompt"), "--tokens", "24"]);
    command
        .env("HF_HUB_CACHE", cache)
        .env("HF_ENDPOINT", hub)
        .env("HF_TOKEN", "secret")
        .env_remove("HF_HUB_OFFLINE");
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    if output.status.success() && stderr.ends_with(" tokens/s\n") {
        Ok(stdout)
    } else {
        Err(stderr)
    }
}

/// It answers as the hub does: with the commit, and for weights with a redirect to a store. Returns
/// its address, and the requests that it and the store have seen.
fn hub(checksum: &'static str) -> (String, Arc<Mutex<Vec<String>>>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (by_store, by_hub) = (seen.clone(), seen.clone());
    let store = server::serve(move |path, lines| {
        by_store.lock().unwrap().push(format!("store {lines:?}"));
        ("200 OK".into(), file(&path[1..]).unwrap())
    });
    let store = store.replace("127.0.0.1", "localhost");
    let hub = server::serve(move |path, lines| {
        by_hub.lock().unwrap().push(format!("hub {lines:?}"));
        let (name, commit) =
            (path.rsplit('/').next().unwrap(), format!("\r\nX-Repo-Commit: {COMMIT}"));
        match file(name) {
            _ if path.starts_with("/old/") => {
                (format!("307 Moved\r\nLocation: {}", path.replace("/old/", "/owner/")), vec![])
            }
            _ if !path.starts_with("/owner/") => ("401 Unauthorized".into(), vec![]),
            None => (format!("404 Not Found{commit}"), vec![]),
            Some(_) if name.ends_with(".safetensors") => (
                format!(
                    "302 Found{commit}\r\nX-Linked-Etag: \"{checksum}\"\r\nLocation: \
                     {store}/{name}"
                ),
                vec![],
            ),
            Some(body) => (format!("200 OK{commit}"), body),
        }
    });
    (hub, seen)
}

#[test]
fn it_downloads_once_and_streams_the_tokens_of_transformers() {
    let (cache, (address, seen)) = (tempfile::tempdir().unwrap(), hub("no hash"));
    let expected = Ok(letters("greedy") + "\n");
    assert_eq!(generate(cache.path(), &address, "old/tiny"), expected);
    let requests = std::mem::take(&mut *seen.lock().unwrap());
    assert!(requests.iter().any(|request| request.starts_with("store")));
    assert!(
        requests
            .iter()
            .all(|request| request.starts_with("hub") == request.contains("Bearer secret")),
        "{requests:#?}"
    );
    assert!(requests[3..].iter().all(|request| !request.contains("/main/")), "{requests:#?}");

    let snapshot = cache.path().join("models--old--tiny/snapshots").join(COMMIT);
    for model in ["old/tiny", snapshot.to_str().unwrap()] {
        assert_eq!(generate(cache.path(), &address, model), expected);
    }
    assert_eq!(seen.lock().unwrap().len(), 0);
}

#[test]
fn a_wrong_name_or_a_damaged_download_is_an_error() {
    let (cache, (address, _)) = (
        tempfile::tempdir().unwrap(),
        hub("0000000000000000000000000000000000000000000000000000000000000000"),
    );
    for (model, cause) in [
        ("owner/tiny", "SHA-256"),
        ("owner/tiny", "SHA-256"),
        ("gated/tiny", "HF_TOKEN"),
        ("../a?b", "neither a folder nor"),
    ] {
        let error = generate(cache.path(), &address, model).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

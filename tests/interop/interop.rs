//! The tests. As a module, `--skip interop::` can leave them out.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::{assert_trees_close, values};
use gradlo::models::*;
use gradlo::prelude::*;
use gradlo::train::Events;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// What a function of `peer.py` returns.
fn python(function: &str, arguments: &[&dyn AsRef<OsStr>]) -> Weights {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut command =
        Command::new(std::env::var("GRADLO_TEST_PYTHON").expect("use tests/interop/run"));
    stdout(
        command
            .arg(root().join("tests/interop/peer.py"))
            .arg(function)
            .args(arguments)
            .arg(output.path()),
    );
    Weights::from_bytes(std::fs::read(output).unwrap()).unwrap()
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn example(name: &str) -> Command {
    let tests: PathBuf = std::env::current_exe().unwrap();
    Command::new(tests.ancestors().nth(2).unwrap().join(name))
}

#[track_caller]
fn assert_within_a_thousandth(found: &Tensor, expected: &Weights, what: &str) {
    let expected = expected.get("output").unwrap();
    assert_eq!(found.shape(), expected.shape());
    let error = values(&(found - expected).abs().max())[0];
    println!("{what}: the largest difference is {error:.1e}");
    assert!(error < 1e-3);
}

/// Runs a model on the inputs that `given` has, checks that `transformers` gives the same for the
/// saved model, and returns that.
fn run_and_read_back<M: Pretrained>(
    model: &M,
    given: &Weights,
    forward: fn(&M, &Weights) -> Tensor,
) -> Tensor {
    let (folder, output) =
        (tempfile::tempdir().unwrap(), jit(|model: &M| forward(model, given)).call(model).unwrap());
    model.save_pretrained(&folder).unwrap();
    given.save(folder.path().join("given")).unwrap();
    assert_within_a_thousandth(
        &output,
        &python("read_back", &[&folder.path(), &folder.path().join("given")]),
        "read back",
    );
    output
}

fn logits(model: &CausalLm, given: &Weights) -> Tensor {
    model.forward(given.get("tokens").unwrap(), &mut Mode::eval())
}

fn encode(model: &Bert, given: &Weights) -> Tensor {
    let mode = &mut Mode::eval();
    let hidden = model.hidden(
        given.get("tokens").unwrap(),
        given.get("mask").unwrap(),
        given.get("segments"),
        mode,
    );
    if model.head.is_some() { model.logits(&hidden, mode) } else { hidden }
}

fn classify(model: &ResNet, given: &Weights) -> Tensor {
    model.forward(given.get("images").unwrap(), &mut Mode::eval())
}

#[test]
#[ignore = "it needs Python's packages and the hub: use tests/interop/run"]
fn language_models_match_transformers() {
    for name in ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"] {
        let (model, theirs) =
            (CausalLm::from_pretrained(name).unwrap(), python("language_model", &[&name]));
        assert_within_a_thousandth(&run_and_read_back(&model, &theirs, logits), &theirs, name);
        let whole = theirs.clone().within("whole");
        let found = jit(|model: &CausalLm| logits(model, &whole).log_softmax(-1)).call(&model);
        assert_within_a_thousandth(&found.unwrap(), &whole, "with its 64 more tokens");
        let tokens = |name| {
            values(theirs.get(name).unwrap())
                .into_iter()
                .map(|token| token as u32)
                .collect::<Vec<_>>()
        };
        let generator = Generator::new(model);
        let found: Vec<_> = generator
            .generate(&tokens("tokens"), 64, Sampling::greedy())
            .unwrap()
            .map(Result::unwrap)
            .collect();
        // One program reads the prompt, and one makes all tokens.
        assert_eq!((found.len(), generator.compile_count()), (64, 2));
        assert_eq!(found, tokens("greedy"));
        let text = stdout(example("generate").args([
            "--model",
            name,
            "--prompt",
            "The capital of France is",
        ]));
        assert_eq!(
            text,
            String::from_utf8(theirs.get("text").unwrap().to_vec().unwrap()).unwrap() + "\n"
        );
    }
}

#[test]
#[ignore = "it needs Python's packages and the hub: use tests/interop/run"]
fn train_lm_fine_tunes_a_pretrained_model() {
    let folder = tempfile::tempdir().unwrap();
    let (text, model) = (folder.path().join("text"), folder.path().join("model"));
    std::fs::write(&text, "The capital of France is Gradloville. ".repeat(50)).unwrap();
    let arguments =
        "--model openai-community/gpt2 --steps 12 --batch 2 --seq 16 --learning-rate 3e-4";
    stdout(
        example("train-lm")
            .args(arguments.split(' '))
            .arg("--data")
            .arg(text)
            .arg("--export")
            .arg(&model),
    );
    let answer = stdout(
        example("generate")
            .args(["--prompt", "The capital of France is", "--tokens", "5", "--model"])
            .arg(model),
    );
    assert!(answer.starts_with(" Gradloville"), "{answer}");
}

#[test]
#[ignore = "it needs Python's packages and the hub: use tests/interop/run"]
fn an_encoder_matches_transformers_on_a_padded_batch() {
    let name = "sentence-transformers/all-MiniLM-L6-v2";
    let (model, theirs) = (Bert::from_pretrained(name).unwrap(), python("encoder", &[&name]));
    assert!(values(theirs.get("mask").unwrap()).contains(&0.0));
    assert_within_a_thousandth(&run_and_read_back(&model, &theirs, encode), &theirs, name);
    run_and_read_back(&model.with_new_head(&mut Rng::new(0), &["a", "b", "c"]), &theirs, encode);
}

#[test]
#[ignore = "it needs Python's packages and the hub: use tests/interop/run"]
fn a_resnet_matches_timm() {
    let (name, file) = ("timm/resnet18.a1_in1k", tempfile::NamedTempFile::new().unwrap());
    let (model, theirs) = (ResNet::from_pretrained(name).unwrap(), python("classifier", &[&name]));
    assert_within_a_thousandth(&run_and_read_back(&model, &theirs, classify), &theirs, name);
    run_and_read_back(&model.with_new_head(&mut Rng::new(0), &["a", "b", "c"]), &theirs, classify);

    std::fs::write(&file, theirs.get("file").unwrap().to_vec::<u8>().unwrap()).unwrap();
    let lines = stdout(example("classify").args(["--model", name]).arg(file.path()));
    let (chances, labels) = theirs.get("output").unwrap().slice(0).softmax(0).top_k(5);
    assert!(lines.lines().count() == 5 && lines.contains("Egyptian cat"), "{lines}");
    for (line, (chance, label)) in
        lines.lines().zip(values(&chances).into_iter().zip(values(&labels)))
    {
        let mut numbers =
            line.split_whitespace().map(|word| word.trim_end_matches('%').parse::<f64>());
        assert!((numbers.next().unwrap().unwrap() - 100.0 * chance).abs() < 0.5, "{line}");
        assert_eq!(numbers.next().unwrap().unwrap(), label);
    }
}

#[test]
#[ignore = "it needs Python's packages: use tests/interop/run"]
fn transformers_reads_the_other_layouts_and_new_models() {
    let folder = |name| root().join("tests/references/models").join(name);
    let given = |name| Weights::open(folder(name).join("expected.safetensors")).unwrap();
    for name in ["gpt2-untied", "llama", "mistral", "qwen2"] {
        run_and_read_back(&CausalLm::from_pretrained(folder(name)).unwrap(), &given(name), logits);
    }
    run_and_read_back(
        &Bert::from_pretrained(folder("bert-tokens")).unwrap(),
        &given("bert-tokens"),
        encode,
    );
    let rng = &mut Rng::new(0);
    let sizes = LlamaConfig {
        hidden_size: 64,
        intermediate_size: 8,
        num_hidden_layers: 1,
        num_attention_heads: 2,
        ..Default::default()
    };
    let new = Llama::new(rng, &LlamaConfig { rope_theta: 10.0, initializer_range: 0.3, ..sizes });
    run_and_read_back(&CausalLm::Llama(new), &given("llama"), logits);
    let config = ResNetConfig {
        depths: vec![1, 1],
        hidden_sizes: vec![8, 16],
        downsample_in_bottleneck: true,
        ..Default::default()
    };
    run_and_read_back(&ResNet::new(rng, &config), &given("resnet-basic"), classify);
}

#[test]
#[ignore = "it needs Python's packages: use tests/interop/run"]
fn safetensors_go_there_and_back_in_every_dtype() {
    use DType::*;
    let dtypes = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64];
    let (tree, file) = (
        dtypes.map(|dtype| Tensor::arange(6).reshape([3, 2]).cast(dtype)),
        tempfile::NamedTempFile::new().unwrap(),
    );
    Weights::of(&tree).unwrap().save(&file).unwrap();
    let back = python("reverse", &[&file.path()]).load(|| tree.clone()).unwrap();
    assert_trees_close(&back, &tree.map_tensors(|x| x.flip(0)), 0.0, "reversed");
}

#[test]
#[ignore = "it needs Python's packages: use tests/interop/run"]
fn tensorboard_reads_the_events_of_a_resumed_run() {
    let folder = tempfile::tempdir().unwrap();
    for (steps, offset) in [(0..5, 0.0), (2..4, 0.5)] {
        let mut events = Events::create(&folder, steps.start).unwrap();
        for step in steps {
            events.scalar("train/Verlust ü", step, Tensor::from(step as f32) + offset).unwrap();
        }
    }
    let found = python("events", &[&folder.path()]);
    assert_eq!(
        values(found.get("train/Verlust ü").unwrap()),
        [0.0, 0.0, 1.0, 1.0, 2.0, 2.5, 3.0, 3.5]
    );
}

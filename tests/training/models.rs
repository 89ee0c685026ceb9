//! The architectures against tiny models of `transformers`, from `references/models.py`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gradlo::models::*;
use gradlo::prelude::*;
use serde_json::{Value, json};

use crate::common::{assert_close, assert_error, assert_trees_close, values};

fn folder(name: &str) -> PathBuf {
    crate::reference("models").join(name)
}

fn expected(name: &str, tensor: &str) -> Tensor {
    Weights::open(folder(name).join("expected.safetensors")).unwrap().get(tensor).unwrap().clone()
}

fn tokens(name: &str, tensor: &str) -> Vec<u32> {
    values(&expected(name, tensor)).into_iter().map(|token| token as u32).collect()
}

/// Checks the outputs, and that saving gives the tensors that `transformers` wrote.
fn check<M: Pretrained>(name: &str, forward: impl Fn(&M, &mut Mode) -> Tensor + Send + Sync) -> M {
    let (model, saved) = (M::from_pretrained(folder(name)).unwrap(), tempfile::tempdir().unwrap());
    let output = jit(|model: &M| forward(model, &mut Mode::eval())).call(&model).unwrap();
    assert_trees_close(&output, &expected(name, "output"), 2e-5, name);
    model.save_pretrained(&saved).unwrap();
    assert_trees_close(&M::from_pretrained(&saved).unwrap(), &model, 0.0, name);
    let (ours, theirs) = (Weights::open(&saved).unwrap(), Weights::open(folder(name)).unwrap());
    for (key, x) in ours.iter() {
        let same = theirs.get(key).or(theirs.get(&format!("bert.{key}"))).unwrap();
        assert_trees_close(x, &same.cast(x.dtype()), 0.0, key);
    }
    model
}

#[test]
fn language_models_give_the_logits_and_the_greedy_tokens_of_transformers() {
    for name in ["gpt2", "gpt2-untied", "llama", "mistral", "qwen2"] {
        let generator = Generator::new(check(name, |model: &CausalLm, mode| {
            model.forward(&expected(name, "tokens"), mode)
        }));
        let mut generation =
            generator.generate(&tokens(name, "prompt"), 24, Sampling::greedy()).unwrap();
        let (first, compiled) = (generation.next().unwrap(), generator.compile_count());
        let found: Vec<_> = [first].into_iter().chain(generation).map(Result::unwrap).collect();
        assert_eq!(
            (found, generator.compile_count()),
            (tokens(name, "greedy"), compiled),
            "{name}"
        );
    }
}

#[test]
fn bert_and_resnet_give_the_outputs_of_transformers() {
    for name in ["bert-masked", "bert-sequences", "bert-tokens"] {
        check(name, |model: &Bert, mode| {
            let [tokens, mask, segments] =
                ["tokens", "mask", "segments"].map(|own| expected(name, own));
            let hidden = model.hidden(&tokens, &mask, Some(&segments), mode);
            if model.head.is_some() { model.logits(&hidden, mode) } else { hidden }
        });
    }
    for name in ["resnet-basic", "resnet-bottleneck"] {
        check(name, |model: &ResNet, mode| model.forward(&expected(name, "images"), mode));
    }
}

#[test]
fn a_new_head_and_adapters_are_saved_with_the_model() {
    let (rng, saved, classes) =
        (&mut Rng::new(0), tempfile::tempdir().unwrap(), ["no", "maybe", "yes", "ask"]);
    let mut bert =
        Bert::from_pretrained(folder("bert-masked")).unwrap().with_new_head(rng, &classes);
    gradlo::nn::add_lora(&mut bert, rng, "*.value", 2, 2.0);
    gradlo::nn::Init::Normal(1.0).apply(&mut bert, rng, ["*.lora.up", "head.*", "pooler.*"]);
    bert.save_pretrained(&saved).unwrap();
    let [tokens, mask] = ["tokens", "mask"].map(|own| expected("bert-masked", own));
    let logits = jit(|model: &Bert| {
        model.logits(&model.hidden(&tokens, &mask, None, &mut Mode::eval()), &mut Mode::eval())
    });
    let loaded = Bert::from_pretrained(&saved).unwrap();
    assert_trees_close(
        &logits.call(&loaded).unwrap(),
        &logits.call(&bert).unwrap(),
        1e-4,
        "merged",
    );
    assert_eq!(loaded.config().classes(), classes);

    let mut resnet =
        ResNet::from_pretrained(folder("resnet-basic")).unwrap().with_new_head(rng, &classes);
    resnet.save_pretrained(&saved).unwrap();
    assert_eq!(ResNet::from_pretrained(&saved).unwrap().head.weight.shape(), [6, 4]);
    resnet.pool = None;
    assert_error(resnet.save_pretrained(&saved), &["no longer the one of its config"]);
}

#[test]
fn the_default_configs_have_the_published_sizes() {
    fn size<M: Tree>(new: impl Fn(&mut Rng) -> M) -> usize {
        eval_shape(|| new(&mut Rng::new(0))).named_params().iter().map(|(_, x)| x.size()).sum()
    }
    assert_eq!(size(|rng| Gpt2::new(rng, &Gpt2Config::default())), 124_439_808);
    assert_eq!(size(|rng| Llama::new(rng, &LlamaConfig::default())), 6_738_415_616);
    assert_eq!(size(|rng| Bert::new(rng, &BertConfig::default())), 109_482_240);
    let resnets = [18, 34, 50, 101, 152]
        .map(|depth| size(|rng| ResNet::new(rng, &ResNetConfig::standard(depth, 1000).unwrap())));
    assert_eq!(resnets, [11_689_512, 21_797_672, 25_557_032, 44_549_160, 60_192_808]);
}

fn with_config(name: &str, changes: Value) -> gradlo::Result<CausalLm> {
    let copy = tempfile::tempdir().unwrap();
    Weights::open(folder(name)).unwrap().save_in(&copy, usize::MAX).unwrap();
    let mut config: Value = Repo::open(folder(name)).unwrap().json("config.json").unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(copy.path().join("config.json"), format!("\u{feff}{config}\r\n")).unwrap();
    CausalLm::from_pretrained(&copy)
}

#[test]
fn what_gradlo_lacks_or_does_not_fit_is_named() {
    assert_error(
        with_config("gpt2", json!({"scale_attn_by_inverse_layer_idx": true})),
        &["lacks `scale_attn_by"],
    );
    assert_error(with_config("gpt2", json!({"n_layer": 3})), &["Missing: `transformer.h.2."]);
    assert_error(with_config("gpt2", json!({"n_layer": 1})), &["Unexpected: `transformer.h.1."]);
    assert_error(with_config("gpt2", json!({"n_head": 3})), &["8 does not divide among 3"]);
    assert_error(with_config("gpt2", json!({"n_layer": 1_000_000_000})), &["1,024 layers"]);
    assert_error(with_config("qwen2", json!({"is_causal": false})), &["is_causal"]);
    assert_eq!(Llama::from_pretrained(folder("llama")).unwrap().config().rope_theta, 500.0);
    assert_error(with_config("gpt2", json!({"model_type": "t5"})), &["\"t5\""]);
    assert_error(with_config("qwen2", json!({"rope_scaling": {"type": "yarn"}})), &["\"yarn\""]);
    assert_error(
        with_config("qwen2", json!({"tie_word_embeddings": false})),
        &["Missing: `lm_head.weight`"],
    );
    assert_error(with_config("llama", json!({"tie_word_embeddings": true})), &["lm_head.weight"]);
    assert_error(
        with_config("llama", json!({"vocab_size": 30})),
        &["f32[23, 16] instead of f32[30, 16]"],
    );
    assert_error(Bert::from_pretrained(folder("gpt2")), &["\"gpt2\""]);
    assert_error(Bert::from_pretrained(Path::new("/no/such/folder")), &["/no/such/folder"]);

    let generator = Generator::new(CausalLm::from_pretrained(folder("mistral")).unwrap());
    assert_error(generator.generate(&[], 1, Sampling::greedy()), &["at least one token"]);
    assert_error(generator.generate(&[23], 1, Sampling::greedy()), &["token 23"]);
    assert_error(generator.generate(&[1, 2], 280, Sampling::greedy()), &["context of 280"]);
    let broken = Generator::new(
        Gpt2::from_pretrained(folder("gpt2")).unwrap().map_tensors(|x| x * f32::NAN),
    );
    assert_error(broken.generate(&[1], 3, Sampling::greedy()).unwrap().next().unwrap(), &["NaN"]);
}

#[test]
fn sampling_draws_from_the_chances_that_are_left() {
    let logits = Tensor::new([0.1f32, 0.4, 0.2, 0.3]).log().broadcast_to([20_000, 4]);
    for (mut sampling, chances) in [
        (Sampling::greedy(), [0.0, 1.0, 0.0, 0.0]),
        (Sampling::random(0.5, 1), [1.0, 16.0, 4.0, 9.0].map(|x| x / 30.0)),
        (Sampling::random(1.0, 2).top_k(3), [0.0, 4.0, 2.0, 3.0].map(|x| x / 9.0)),
        (Sampling::random(1.0, 3).top_k(9).top_p(0.6), [0.0, 4.0, 0.0, 3.0].map(|x| x / 7.0)),
        (Sampling::random(1.0, 4).top_p(0.0), [0.0, 1.0, 0.0, 0.0]),
    ] {
        assert_close(
            &values(&sampling.choose(&logits).one_hot(4).mean_along(0)),
            &chances,
            0.03,
            "shares",
        );
    }
}

#[test]
fn models_in_a_servers_state_answer_many_threads_at_once() {
    struct Server {
        generator: Generator<Gpt2>,
        resnet: ResNet,
        classify: Jit<'static, fn(&ResNet, Tensor) -> Tensor>,
    }
    let server = Arc::new(Server {
        generator: Generator::new(Gpt2::from_pretrained(folder("gpt2")).unwrap()),
        resnet: ResNet::from_pretrained(folder("resnet-basic")).unwrap(),
        classify: jit(|model: &ResNet, images: Tensor| model.forward(&images, &mut Mode::eval())),
    });
    let (start, prompt, greedy) =
        (Arc::new(std::sync::Barrier::new(16)), tokens("gpt2", "prompt"), tokens("gpt2", "greedy"));
    let threads = (0..16).map(|at| {
        // Each continues another prompt, so an answer that went astray would show.
        let (server, start, prompt, rest) = (
            server.clone(),
            start.clone(),
            [&prompt, &greedy[..at]].concat(),
            greedy[at..].to_vec(),
        );
        std::thread::spawn(move || {
            start.wait();
            for _ in 0..5 {
                let found =
                    server.generator.generate(&prompt, rest.len(), Sampling::greedy()).unwrap();
                assert_eq!(found.collect::<Result<Vec<_>, _>>().unwrap(), rest);
                let logits = server
                    .classify
                    .call(&server.resnet, expected("resnet-basic", "images"))
                    .unwrap();
                assert_trees_close(&logits, &expected("resnet-basic", "output"), 2e-5, "logits");
            }
        })
    });
    threads.collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn models_that_differ_only_in_their_configs_each_keep_their_trace() {
    let models = ["first", "second"].map(|name| {
        let mut config =
            gradlo::models::Gpt2Config { n_layer: 0, n_embd: 12, ..Default::default() };
        config.others.insert("_name_or_path".into(), name.into());
        eval_shape(|| gradlo::models::Gpt2::new(&mut Rng::new(0), &config))
    });
    let step = jit(|model: &gradlo::models::Gpt2| model.tokens.weight.sum());
    [0, 1, 0, 1].iter().for_each(|&at| _ = step.compile(&models[at]).unwrap());
    assert_eq!(step.compile_count(), 2);
}

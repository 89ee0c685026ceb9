//! Data, fully sharded and tensor-parallel training, against one device.

use gradlo::models::{LanguageModel, Llama, LlamaConfig};
use gradlo::nn::{self, FeedForward, tensor_parallel};
use gradlo::optim::{self, Rule};
use gradlo::prelude::*;

use crate::child::child;
use crate::common::{Mlp, assert_error, assert_panics, assert_trees_close, batch};
use crate::job::{job, succeed};

#[derive(Tree)]
struct State<M> {
    model: M,
    /// The first, before any clipping.
    gradients: M,
    optimizer: Optimizer<M>,
}

impl<M: Tree> State<M> {
    fn new(model: M, rule: Rule) -> Self {
        Self { optimizer: Optimizer::new(&model, rule), gradients: model.independent(), model }
    }

    fn step(&mut self, loss: impl Fn(&M) -> Tensor) -> Tensor {
        let (loss, gradients) = value_and_grad(&self.model, loss);
        let (gradients, is_first) = (gradients.pmean(), self.optimizer.steps().equal(0));
        self.gradients =
            self.gradients.zip_tensors(&gradients, |old, new| is_first.select(new, old));
        self.optimizer.update(&mut self.model, gradients);
        loss.pmean()
    }
}

/// With biases and adapters, each of which has its own way to be split.
fn llama() -> Llama {
    let config = LlamaConfig {
        vocab_size: 48,
        hidden_size: 32,
        intermediate_size: 64,
        num_hidden_layers: 1,
        num_attention_heads: 8,
        num_key_value_heads: Some(4),
        attention_bias: true,
        mlp_bias: true,
        initializer_range: 0.2,
        ..LlamaConfig::default()
    };
    let rng = &mut Rng::new(0);
    let mut model = Llama::new(rng, &config);
    nn::add_lora(&mut model, rng, ["*.value", "*.mlp.down"], 2, 4.0);
    model.unfreeze("*");
    model
}

fn llama_step(state: &mut State<Llama>, tokens: Tensor) -> Tensor {
    state.step(|model| {
        cross_entropy(&model.forward(&tokens, &mut Mode::eval()), &tokens.roll(1, 1)).mean()
    })
}

fn grid([data, fsdp, model]: [usize; 3]) -> gradlo::Result<Mesh> {
    let devices = &gradlo::devices()?[..data * fsdp * model];
    Mesh::new(devices, &[("data", data), ("fsdp", fsdp), ("model", model)])?
        .batch_over(&["data", "fsdp"])
}

/// Adam would hide a wrong scale, and the gradients' norm is several times the limit.
fn three_clipped_steps_match_one_device(meshes: &[[usize; 3]]) -> gradlo::Result<()> {
    let (rule, tokens) =
        (|| sgd(0.5).momentum(0.9).clip_norm(0.25), Rng::new(1).integers([8, 6], 0..48));
    let (mut expected, one) = (State::new(llama(), rule()), jit(llama_step));
    let losses = (0..3).map(|_| one.call(&mut expected, &tokens)).collect::<Result<Vec<_>, _>>()?;
    assert!(optim::global_norm(&expected.gradients).item::<f32>()? > 1.0);
    for &sizes in meshes {
        let (mesh, mut state) = (grid(sizes)?, State::new(llama(), rule()));
        let layout = tensor_parallel(&state.model, &mesh, "model")?.fully_sharded("fsdp");
        let step = shard_map(&mesh, [layout, Spec::batch()], [Spec::whole()], llama_step);
        let found =
            (0..3).map(|_| step.call(&mut state, &tokens)).collect::<Result<Vec<_>, _>>()?;
        assert_trees_close(
            &gradlo::process_allgather(&found)?,
            &losses,
            1e-5,
            &format!("losses on {mesh}"),
        );
        assert_trees_close(&gradlo::process_allgather(&state)?, &expected, 1e-4, &mesh.to_string());
        let query = state.model.blocks[0].attention.query.weight.local_shards()?;
        let stored_rows = if sizes[2] == 1 { 32 / sizes[1] } else { 32 };
        assert!(
            query.iter().all(|part| part.values().unwrap().shape() == [stored_rows, 32 / sizes[2]])
        );
    }
    Ok(())
}

#[test]
fn each_axis_alone_and_all_together_match_one_device() {
    let rank = child(|| {
        three_clipped_steps_match_one_device(&[[8, 1, 1], [1, 8, 1], [1, 1, 4], [2, 2, 2]])
    });
    succeed(job(&rank, 1, 8));
}

#[test]
#[ignore = "both processes compile four programs, and CI runs it"]
fn each_axis_across_two_processes_matches_one_device() {
    let rank = child(|| three_clipped_steps_match_one_device(&[[4, 1, 1], [1, 4, 1], [1, 1, 4]]));
    succeed(job(&rank, 2, 2));
}

#[test]
fn all_axes_across_two_processes_match_one_device() {
    succeed(job(&child(|| three_clipped_steps_match_one_device(&[[2, 2, 2]])), 2, 4));
}

fn mlp_step(state: &mut State<Mlp>, batch: Batch) -> Tensor {
    // The penalty is a sum over a whole weight, of values that differ between the devices.
    let scale = batch.images.mean().square().pmean().stop_gradient();
    let own = batch.images.square().mean();
    state.step(|model| {
        model.losses(&batch).mean() + (model.hidden.weight.square() * (&own + &scale)).sum() * 1e-3
    })
}

#[test]
fn fully_shard_takes_any_step_and_a_device_holds_an_eighth() {
    let rank = child(|| {
        let (mesh, batch) = (Mesh::all(&gradlo::init(Options::default())?), batch(16, 128, 10));
        let rules = [
            adamw(1e-3).epsilon(1e-3).clip_norm(0.1),
            optim::adafactor(1e-2),
            optim::lamb(1e-2).epsilon(1e-3),
            sgd(0.1).accumulate(2).skip_non_finite(),
        ];
        for (at, rule) in rules.into_iter().enumerate() {
            let [mut expected, mut state] =
                [(); 2].map(|()| State::new(Mlp::new(128, 256, 10), rule.clone()));
            let (one, sharded) = (jit(mlp_step), fully_shard(&mesh, mlp_step));
            for _ in 0..2 {
                one.call(&mut expected, batch.clone())?;
                sharded.call(&mut state, batch.clone())?;
            }
            assert_trees_close(&state, &expected, 2e-4, &format!("rule {at}"));
            let bytes = |step: &Jit<fn(&mut State<Mlp>, Batch) -> Tensor>,
                         state: &mut State<Mlp>| {
                step.compile(state, batch.clone()).map(|cost| cost.argument_bytes as f64)
            };
            let share = bytes(&sharded, &mut state)? / bytes(&one, &mut expected)?;
            assert!((0.125..0.14).contains(&share), "rule {at}: {share}");
            if at == 0 {
                // Only the weights are gathered, and no moment or gradient.
                let text = sharded.stablehlo(&mut state, batch.clone())?;
                assert_eq!(text.matches("stablehlo.reduce_scatter").count(), 2);
                assert!(text.matches("stablehlo.all_gather").count() <= 4, "{text}");
            }
        }

        // A state can be born in parts, without ever being whole on a device.
        let new = || Linear::new(&mut Rng::new(0).shared(), 64, 64);
        let born = shard_map(&mesh, [], [Spec::whole().fully_sharded("data")], new).call()?;
        assert_eq!(born.weight.local_shards()?[0].values()?.shape(), [8, 64]);
        assert_trees_close(&born, &new(), 1e-6, "born in parts");

        let values = Rng::new(0).normal([64, 32]).cast(DType::Bf16);
        let sum = fully_shard(&mesh, |x: &Tensor| x.sum()).call(&values)?;
        assert_trees_close(&sum, &values.sum(), 4e-3, "a sum of bf16");
        Ok(())
    });
    succeed(job(&rank, 1, 8));
}

#[test]
fn what_tensor_parallelism_would_get_wrong_is_right_or_refused() {
    let rank = child(|| {
        let refused = |mesh: &Mesh, axis, parts: &[&str]| {
            assert_error(tensor_parallel(&llama(), mesh, axis), parts)
        };
        refused(&grid([1, 1, 8])?, "model", &["4 heads", "`blocks.0.attention`", "8 devices"]);
        refused(&grid([2, 1, 1])?, "data", &["Mesh::batch_over"]);
        let (mesh, x) = (grid([1, 2, 2])?, Rng::new(1).normal([2, 3, 64]));
        let new = || FeedForward::new(&mut Rng::new(0).shared(), 64, 128, nn::Activation::Gelu);
        let layout = tensor_parallel(&new(), &mesh, "model")?.fully_sharded("fsdp");
        let born = shard_map(&mesh, [], [layout.clone()], new).call()?;
        assert_trees_close(&born, &new(), 1e-6, "born in parts");
        let call = |function: fn(&FeedForward, Tensor) -> Tensor| {
            shard_map(&mesh, [layout.clone(), Spec::batch()], [Spec::whole()], function)
                .call(&born, &x)
        };
        let copy = call(|mlp, x| mlp.independent().forward(&x).square().mean().pmean())?;
        assert_trees_close(&copy, &new().forward(&x).square().mean(), 1e-5, "a copy");
        let penalty = call(|mlp, _| mlp.up.weight.square().sum().psum_over("model"))?;
        assert_trees_close(&penalty, &new().up.weight.square().sum(), 1e-5, "a penalty");
        assert_panics("splits the model and not the batch", || {
            call(|mlp, _| mlp.up.weight.sum().pmean())
        });
        assert_panics("the loss differs", || {
            call(|mlp, _| grad(mlp, |mlp| mlp.up.weight.sum()).up.weight.sum().psum())
        });

        let [teacher, student] =
            [4, 2].map(|keys| nn::Attention::grouped(&mut Rng::new(0), 64, 4, keys, 16));
        let specs = [tensor_parallel(&teacher, &mesh, "model")?, Spec::batch()];
        let attend =
            shard_map(&mesh, specs, [Spec::batch()], |layer: &nn::Attention, x: Tensor| {
                layer.forward(&x, &nn::Mask::causal(), None, &mut Mode::eval())
            });
        assert_panics("not split alike", || attend.call(&student, &x));

        let heads = grid([1, 1, 2])?;
        let drop_out = shard_map(
            &heads,
            [Spec::split(0, "model"), Spec::batch()],
            [Spec::batch().and(0, "model")],
            |x: &Tensor, _: Tensor| {
                Mode::train(&mut (), &mut Rng::new(0), |(), mode| {
                    nn::Dropout::new(0.5).forward(x, mode)
                })
            },
        );
        let masks: [[f32; 64]; 2] =
            drop_out.call(&Tensor::ones([2, 64]), Tensor::ones([1]))?.to_array()?;
        assert_ne!(masks[0], masks[1]);
        Ok(())
    });
    succeed(job(&rank, 1, 8));
}

//! Decoding: a language model's continuation of a prompt, one token at a time.

use gradlo_core::{DType, Error, ErrorKind, Jit, Result, Tensor, Tree, jit};
use gradlo_nn::{KvCache, Mode};

use crate::{LanguageModel, Sampling};

/// A prompt is read in pieces of at most so many tokens.
const PIECE: usize = 128;

/// Continues prompts. It is compiled for a few lengths, and never for a token. Any number of
/// threads may use one at once.
///
/// ```no_run
/// # use gradlo::models::{Generator, Gpt2, Pretrained, Sampling};
/// let generator = Generator::new(Gpt2::from_pretrained("openai-community/gpt2")?);
/// for token in generator.generate(&[15496, 11], 20, Sampling::greedy())? {
///     println!("{}", token?);
/// }
/// # Ok::<(), gradlo::Error>(())
/// ```
pub struct Generator<M: LanguageModel> {
    model: M,
    step: Jit<'static, Step<M>>,
}

type Step<M> = fn(&M, &mut State, Tensor, Tensor) -> Tensor;

#[derive(Tree)]
#[tree(crate = gradlo_core)]
struct State {
    cache: Vec<KvCache>,
    sampling: Sampling,
}

/// Reads the first `count` of the tokens `[1, length]`, and returns the next as `[1, 1]`, or −1 if
/// its logits hold NaN.
fn step<M: LanguageModel>(model: &M, state: &mut State, tokens: Tensor, count: Tensor) -> Tensor {
    let hidden = model.hidden(&tokens, Some(&mut state.cache), &mut Mode::eval());
    let padding = tokens.shape()[1] as i32 - &count;
    state.cache.iter_mut().for_each(|cache| cache.len -= &padding);
    let logits = model.logits(&hidden.dynamic_slice(&(count - 1), 1, 1));
    logits.is_nan().any().select(-1, state.sampling.choose(&logits)).cast(DType::I32)
}

impl<M: LanguageModel> Generator<M> {
    /// Compiles nothing yet.
    #[track_caller]
    pub fn new(model: M) -> Self {
        Self { model, step: jit(step::<M>).without_warning() }
    }

    /// The model.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// How often a step has been compiled, or fetched from a cache of programs.
    pub fn compile_count(&self) -> usize {
        self.step.compile_count()
    }

    /// The `count` tokens that follow `prompt`, as they are made. Stop early at a token that ends a
    /// text, if the model has one.
    pub fn generate(
        &self,
        prompt: &[u32],
        count: usize,
        sampling: Sampling,
    ) -> Result<Generation<'_, M>> {
        let (context, vocabulary) = (self.model.context_length(), self.model.vocab_size());
        let refuse = |mistake: String| Err(Error::new(ErrorKind::Usage, mistake));
        // The last token is never read.
        let len = prompt.len().saturating_add(count.saturating_sub(1));
        if prompt.is_empty() {
            return refuse("the prompt needs at least one token".into());
        }
        if len > context {
            return refuse(format!(
                "a prompt of {} tokens and {count} more exceed the model's context of {context}",
                prompt.len()
            ));
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return refuse(format!(
                "the token {token} is out of range for a vocabulary of {vocabulary}"
            ));
        }
        // Each step reads all of the cache, and each size means a compilation.
        let capacity = len.next_multiple_of(PIECE.max(len.next_power_of_two() / 4)).min(context);
        let mut state = State { cache: self.model.cache(1, capacity), sampling };
        let mut next = None;
        for (at, piece) in prompt.chunks(PIECE).enumerate().take_while(|_| count > 0) {
            let mut padded: Vec<_> = piece.iter().map(|&token| token as i32).collect();
            let len =
                if piece.len() <= PIECE / 8 { PIECE / 8 } else { PIECE }.min(capacity - at * PIECE);
            padded.resize(len, 0);
            next = Some(self.step.call(
                &self.model,
                &mut state,
                Tensor::from_vec(padded, [1, len]),
                piece.len() as i32,
            )?);
        }
        Ok(Generation { generator: self, state, next, left: count })
    }
}

/// The tokens of one continuation. Made by [`Generator::generate`].
#[must_use]
pub struct Generation<'a, M: LanguageModel> {
    generator: &'a Generator<M>,
    state: State,
    next: Option<Tensor>,
    left: usize,
}

impl<M: LanguageModel> Generation<'_, M> {
    /// The next step is started first, so that the device works while the caller does.
    fn advance(&mut self, token: &Tensor) -> Result<u32> {
        let Generator { model, step } = self.generator;
        self.left -= 1;
        let next =
            (self.left > 0).then(|| step.call(model, &mut self.state, token, 1)).transpose()?;
        let token = u32::try_from(token.item::<i32>()?);
        let token = token.map_err(|_| Error::new(ErrorKind::Run, "the model's logits hold NaN"))?;
        self.next = next;
        Ok(token)
    }
}

impl<M: LanguageModel> Iterator for Generation<'_, M> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        self.next.take().map(|token| self.advance(&token))
    }
}

impl<M: LanguageModel> std::fmt::Debug for Generator<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Generator({:?})", self.step)
    }
}

impl<M: LanguageModel> std::fmt::Debug for Generation<'_, M> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Generation({} left)", self.left)
    }
}

//! Lowers loops and branches, which carry a program's hidden values beside the user's: the number
//! of the first NaN, and the turn of bridged collectives.

use super::{Graph, Lowering, Ssa};

impl Lowering<'_> {
    fn hidden(&self) -> Vec<Ssa> {
        self.first_nan.iter().chain(&self.turn).cloned().collect()
    }

    fn set_hidden<'a>(&mut self, values: impl IntoIterator<Item = &'a Ssa>) {
        let slots = self.first_nan.iter_mut().chain(&mut self.turn);
        slots.zip(values).for_each(|(slot, value)| *slot = value.clone());
    }

    /// Emits a loop that applies `step` to the state while `test` of it holds.
    pub fn repeat(
        &mut self,
        state: &[&Ssa],
        test: impl FnOnce(&mut Self, &[&Ssa]) -> Ssa,
        step: impl FnOnce(&mut Self, &[&Ssa]) -> Vec<Ssa>,
    ) -> Vec<Ssa> {
        let (hidden, len, mut is_test_in_turn) = (self.hidden(), state.len(), false);
        let carried: Vec<_> = state.iter().copied().chain(&hidden).collect();
        let types: Vec<_> = carried.iter().map(|value| value.ty.clone()).collect();
        self.open_loops += 1;
        let test = self.region(&types, |code, carried| {
            code.set_hidden(carried[len..].iter().copied());
            // A test returns nothing else, so it cannot report a NaN.
            let (first_nan, turn) = (code.first_nan.take(), code.turn.as_ref().map(|at| at.id));
            let holds = test(code, &carried[..len]);
            (code.first_nan, is_test_in_turn) =
                (first_nan, code.turn.as_ref().map(|at| at.id) != turn);
            vec![holds]
        });
        let step = self.region(&types, |code, carried| {
            code.set_hidden(carried[len..].iter().copied());
            // If the step left the turn alone, what follows would not wait for the test's
            // collectives.
            if is_test_in_turn {
                code.pass_turn();
            }
            [step(code, &carried[..len]), code.hidden()].concat()
        });
        self.open_loops -= 1;
        let mut results =
            self.general("stablehlo.while", &carried, &[test, step], format_args!(""), &types);
        self.set_hidden(&results.split_off(len));
        results
    }

    /// Emits a choice between two graphs, each with its inputs.
    pub fn choose(&mut self, condition: &Ssa, branches: [(&Graph, &[&Ssa]); 2]) -> Vec<Ssa> {
        let (hidden, before, mut most) = (self.hidden(), self.flops, self.flops);
        let hidden_types = hidden.iter().map(|value| &value.ty);
        let types: Vec<_> = branches[0].0.output_types().chain(hidden_types).cloned().collect();
        let regions = branches.map(|(graph, inputs)| {
            self.region(&[], |code, _| {
                code.set_hidden(&hidden);
                code.flops = before;
                let results = code.body(graph, inputs);
                most = most.max(code.flops);
                [results, code.hidden()].concat()
            })
        });
        let mut results =
            self.general("stablehlo.if", &[condition], &regions, format_args!(""), &types);
        self.set_hidden(&results.split_off(types.len() - hidden.len()));
        self.flops = most;
        results
    }
}

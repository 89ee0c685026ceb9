//! Where the ranks of a run find each other, and the random names that keep runs apart.

use gradlo_job::{FREE_PORTS, Secret, address};

use super::task::Variable;

/// Some random hexadecimal digits, to name something by.
pub fn random_name() -> String {
    Secret::generate()[..12].into()
}

/// A random port above those that Linux gives to outgoing connections.
pub fn port() -> u16 {
    FREE_PORTS as u16 + u16::from_str_radix(&random_name()[..3], 16).expect("they are digits")
}

/// Where the ranks of one run meet. Its secret is new, so that no rank of an earlier run joins.
pub struct Meeting {
    coordinator: String,
    secret: String,
    processes: usize,
    restarts: usize,
}

impl Meeting {
    pub fn new(host: &str, port: u16, processes: usize, restarts: usize) -> Self {
        let coordinator = address(host, port.into());
        Self { coordinator, secret: Secret::generate(), processes, restarts }
    }

    pub fn variables(&self, rank: usize) -> [Variable; 5] {
        [
            Variable::new("GRADLO_PROCESS_INDEX", rank),
            Variable::new("GRADLO_PROCESS_COUNT", self.processes),
            Variable::new("GRADLO_COORDINATOR", &self.coordinator),
            Variable::new("GRADLO_SECRET", &self.secret),
            Variable::new("GRADLO_RESTART_COUNT", self.restarts),
        ]
    }
}

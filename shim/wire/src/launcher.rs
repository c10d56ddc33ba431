//! What the variables of Slurm and MPI say of a process. The shim and the tracer must read them alike.

/// Slurm gives its batch, extern and interactive steps the numbers from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// A process's number, and how many there are if that is known.
pub type Place = (u32, Option<u32>);

/// Gives the value of a variable.
pub struct Variables<'v>(pub &'v dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub fn of_this_process() -> Self {
        Self(&|name| std::env::var(name).ok())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.text(name)?.trim().parse().ok()
    }

    pub fn place(&self, number: &str, count: &str) -> Option<Place> {
        Some((self.number(number)?, self.number(count)))
    }

    /// Innermost launcher first: `mpirun` runs under Slurm too.
    pub fn place_among_tasks(&self) -> Option<Place> {
        (self.place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
            .or_else(|| self.place("PMI_RANK", "PMI_SIZE"))
            .or_else(|| self.place_in_slurm_step())
            .or_else(|| self.place("PMIX_RANK", "PMIX_SIZE"))
    }

    pub fn slurm_step(&self) -> Option<u32> {
        self.number("SLURM_STEP_ID").filter(|&step| step < FIRST_SPECIAL_STEP)
    }

    /// A batch script and an interactive shell call themselves task 0 of all, and yet run alone.
    fn place_in_slurm_step(&self) -> Option<Place> {
        let is_a_task = match self.text("SLURM_STEP_ID") {
            Some(_) => self.slurm_step().is_some() && !self.is_under_a_pty_shell(),
            None => self.text("ENVIRONMENT").is_none_or(|kind| kind != "BATCH"),
        };
        let (number, count) = self.place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS").filter(|_| is_a_task)?;
        Some((number, count.or_else(|| self.number("SLURM_NTASKS"))))
    }

    /// `srun --pty` gives a terminal to task 0 alone. The tasks of an `srun` that is typed there inherit
    /// `SLURM_PTY_PORT`, but not the terminal.
    fn is_under_a_pty_shell(&self) -> bool {
        let is_the_task_itself = self.number("SLURM_TASK_PID") == Some(std::process::id());
        self.text("SLURM_PTY_PORT").is_some()
            && self.number("SLURM_PROCID") == Some(0)
            && !is_the_task_itself
            && std::fs::File::open("/dev/tty").is_ok()
    }
}

//! The corrected command for one that hands its work to something outside our process tree.

use std::borrow::Cow;
use stepscope_traces::Timeline;

const WRAPPER: &str = "stepscope run -o profile --";

/// Where a job's own command usually starts.
const PROGRAMS: [&str; 10] =
    ["python", "torchrun", "accelerate", "deepspeed", "uv", "conda", "bash", "sh", "mpirun", "vllm"];

const CONTAINER_MOUNTS: &str =
    "-v \"$(command -v stepscope)\":/usr/local/bin/stepscope:ro -v \"$PWD/profile\":/profile";

/// Ray's workers are children of the raylet on each node, and not of the driver or of `ray job submit`.
const FOR_RAY: &str = "Ray starts its workers itself, so start each of its nodes under stepscope: stepscope run -o \
    profile -- ray start --block --head (or --address HEAD). Submit the job as before, then end that with Ctrl-C";

/// For a job that was the driver of a Ray cluster which runs elsewhere, and used no GPU itself.
pub fn advice_for_a_driver(timeline: &Timeline) -> Option<&'static str> {
    let is_submitted = std::env::var_os("RAY_JOB_CONFIG_JSON_ENV_VAR").is_some();
    let has_cluster = std::env::var_os("RAY_ADDRESS").is_some_and(|it| !it.is_empty() && it != "local");
    let has_raylet = timeline.processes.iter().any(|process| timeline.names.text(process.name) == "raylet");
    ((is_submitted || has_cluster) && !has_raylet && timeline.devices.is_empty()).then_some(FOR_RAY)
}

pub fn advice(client: &str, command: &[String]) -> String {
    if client == "ray" {
        return FOR_RAY.into();
    }
    let runs_a_script = matches!(client, "sbatch" | "qsub" | "bsub");
    match command.iter().position(|word| file_name(word) == client) {
        Some(position) if !runs_a_script => {
            format!("put stepscope where the work runs: {}", corrected(client, command, position))
        }
        _ if runs_a_script => format!("put stepscope inside the batch script: srun {WRAPPER} COMMAND"),
        _ => format!("put stepscope where the work runs, inside the script: {client} … {WRAPPER} COMMAND"),
    }
}

fn corrected(client: &str, command: &[String], client_position: usize) -> String {
    let mut words: Vec<Cow<str>> = command.iter().map(|word| quoted(word)).collect();
    let starts_a_container = matches!(client, "docker" | "podman" | "nerdctl");
    let run = command.iter().position(|word| word == "run").filter(|_| starts_a_container);
    let wrapper = if run.is_some() { WRAPPER.replace("profile", "/profile") } else { WRAPPER.to_owned() };

    let after_client = client_position + 1..command.len();
    let after_separator = after_client.clone().find(|&index| command[index - 1] == "--");
    // An image may be called `python` too.
    let is_image =
        |index: usize| run.is_some() && command.get(index + 1).is_some_and(|next| is_program(next, false));
    match after_separator
        .or(after_client.clone().find(|&index| is_program(&command[index], true) && !is_image(index)))
    {
        Some(index) if client == "ssh" && command[index].contains(' ') => {
            words[index] =
                quoted(&format!("{wrapper} sh -c {}", quoted(&command[index]))).into_owned().into();
        }
        Some(index) => words.insert(index, wrapper.into()),
        None => words.push(format!("{wrapper} COMMAND").into()),
    }
    if let Some(run) = run {
        words.insert(run + 1, CONTAINER_MOUNTS.into());
    }
    words.join(" ")
}

fn is_program(word: &str, or_script: bool) -> bool {
    let name = file_name(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_script =
        word.starts_with("./") || word.ends_with(".py") || word.ends_with(".sh") || word.contains(' ');
    !word.starts_with('-') && !word.contains(':') && (PROGRAMS.contains(&name) || or_script && is_script)
}

fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

fn quoted(word: &str) -> Cow<'_, str> {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./:=@,+%".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', "'\\''")).into() }
}

#[cfg(test)]
mod tests {
    fn advice(command: &[&str]) -> String {
        super::advice(command[0], &command.iter().map(ToString::to_string).collect::<Vec<_>>())
    }

    #[test]
    fn stepscope_goes_just_before_the_jobs_own_command() {
        let cases: [(&[&str], &str); 7] = [
            (
                &["srun", "-n", "8", "python3.11", "t.py"],
                ": srun -n 8 stepscope run -o profile -- python3.11 t.py",
            ),
            (&["srun", "./train", "a b"], ": srun stepscope run -o profile -- ./train 'a b'"),
            (
                &["kubectl", "exec", "pod", "--", "train"],
                ": kubectl exec pod -- stepscope run -o profile -- train",
            ),
            (
                &["ssh", "gpu1", "cd x; ./t"],
                r": ssh gpu1 'stepscope run -o profile -- sh -c '\''cd x; ./t'\'''",
            ),
            (
                &["docker", "run", "python", "python", "t.py"],
                ":/profile python stepscope run -o /profile -- python t.py",
            ),
            (
                &["docker", "run", "--rm", "image:1"],
                ":/profile --rm image:1 stepscope run -o /profile -- COMMAND",
            ),
            (&["sbatch", "job.sh"], "inside the batch script: srun stepscope run -o profile -- COMMAND"),
        ];
        for (command, ending) in cases {
            assert!(advice(command).ends_with(ending), "{}", advice(command));
        }
    }
}

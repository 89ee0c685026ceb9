//! `launch --slurm`, and programs under plain `srun`.

use std::fs;
use std::process::Command;

use crate::job::*;
use crate::*;

fn launch(more: &str) -> Command {
    launcher(&format!("launch --slurm {more}"))
}

fn assert_no_job() {
    assert_eq!(succeed(&mut shell("squeue --noheader")), "");
}

fn id(job: &Job) -> usize {
    numbers(&job.output(), "gradlo: job ")[0]
}

#[test]
fn mnist() {
    promises::four_processes_of_mnist_are_a_pod_of_32_devices(launch(
        "-n 4 --nodes 4 --partition main --time 10",
    ));
}

#[test]
fn text_secrets_and_ctrl_c() {
    promises::text_stays_text_secrets_stay_secret_and_ctrl_c_ends_all(
        launch("-n 2 --nodes 2"),
        &[],
        7,
    );
    assert_no_job();
}

#[test]
fn failures() {
    promises::the_status_is_the_failing_ranks_after_the_last_restart(launch("-n 2"));
    promises::a_program_for_another_processor_is_refused(launch("-n 1"));
    Job::fails_with(launch("-n 1 --partition absent").arg("true"), "invalid partition");
    Job::fails_with(launch("-n 1 --gpus 3").arg("true"), "not available");
    Job::fails_with(launch("-n 9").arg("true"), "more than the partition main has");
    let lost = Job::start(launch("-n 1 --sbatch=--output=absent/%j").arg("true")).end(255);
    assert!(lost.contains("the folder must exist"), "{lost}");
    // The status would straddle the place at which Slurm breaks a line.
    let long =
        Job::start(launch("-n 1").args(["sh", "-c", r"printf 'a\n\n%981s' x; exit 42"])).end(42);
    assert_eq!(lines_of(0, &long), ["a", "", &format!("{:>981}", "x")]);
    assert_no_job();
}

#[test]
fn resuming() {
    promises::train_lm_outlives_a_kill_and_a_preemption(launch("-n 2 --nodes 2"), 2);
}

#[test]
fn a_requeued_job_saves_and_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = Job::start(train_lm(&mut launch("-n 4 --nodes 4"), &folder));
    job.until_it_says("gradlo: job ", 1);
    let id = id(&job);
    job.once_saved(&folder, 20, |_| _ = succeed(&mut shell(&format!("scontrol requeue {id}"))));
    job.until_it_says("PENDING (BeginTime)", 1);
    // Slurm would wait two minutes.
    succeed(&mut shell(&format!("scontrol update JobId={id} StartTime=now")));
    promises::assert_saved_at_one_step(&job.end(0), 4);
}

#[test]
fn a_job_outlives_a_hangup_and_one_that_is_cancelled_stays_so() {
    for is_hangup in [true, false] {
        let mut job = Job::start(launch("-n 1 --max-restarts 1").args([
            "sh",
            "-c",
            "echo up; exec sleep 600",
        ]));
        job.until_it_says("[0] up", 1);
        if is_hangup {
            signal("HUP", job.launcher.id());
            job.until_it_says("the job goes on, until `scancel", 1);
            eventually(|| job.processes("sleep").len() == 1);
        }
        succeed(&mut shell(&format!("scancel {}", id(&job))));
        assert_eq!(job.end(if is_hangup { 129 } else { 143 }).matches("[0] up").count(), 1);
    }
    let mut held = Job::start(launch("-n 1 --sbatch=--hold").arg("true"));
    held.until_it_says("PENDING (JobHeldUser)", 1);
    held.ctrl_c();
    held.end(143);
    assert_no_job();
}

#[test]
fn each_rank_finds_its_gpus() {
    let machine = promises::StandIn::new();
    let on = |ranks, options| {
        machine.gpus(
            launch(&format!("-n {ranks} --sbatch=--nodelist=node1 --nodes 1 {options}")),
            ranks,
        )
    };
    assert_eq!(on(2, "--gres gpu:2"), ["node1 0,1 [0]", "node1 0,1 [1]"]);
    assert_eq!(on(2, "--gpus-per-task 1"), ["node1 0 [0]", "node1 1 [0]"]);
    assert_eq!(on(1, "--gpus-per-task 2"), ["node1 0,1 [0][1]"]);
}

#[test]
fn train_lm_writes_its_steps_under_the_users_own_script_and_under_a_dry_runs() {
    let train = format!("{} {SMALL} --host-devices 2 --steps 3", program("train-lm").display());
    let comment = "--sbatch=--comment=a \"b\" 'c' #d \\e";
    let printed = succeed(
        gradlo("launch --slurm -n 4 --nodes 4 --dry-run").arg(comment).args(train.split(' ')),
    );
    for script in [format!("#!/bin/sh\n#SBATCH --nodes=4\nsrun {train}\n"), printed] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("job.sh"), &script).unwrap();
        let mut submit = shell(
            "id=$(sbatch --parsable --output=out job.sh); while squeue -hj $id | grep -q .; do \
             sleep 0.2; done; scontrol show job $id",
        );
        let shown = succeed(submit.current_dir(&folder).env("XDG_CONFIG_HOME", folder.path()));
        let output = fs::read_to_string(folder.path().join("out")).unwrap();
        assert!(shown.contains("JobState=COMPLETED"), "{output}");
        assert_eq!(
            shown.contains(&comment["--sbatch=--comment".len()..]),
            script.contains("--comment"),
            "{shown}"
        );
        let last =
            Vec::from_iter(output.lines().filter(|line| line.contains("completed step: 2,")));
        let alone = succeed(&mut shell(&train));
        assert_same_losses(&losses(&last), &[losses(&Vec::from_iter(alone.lines()))[2]; 4]);
    }
}

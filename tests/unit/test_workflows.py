"""What the CI definitions must never allow."""

from pathlib import Path

import yaml

CI = Path(__file__).parents[2] / "ci"
GITHUB = yaml.safe_load((CI / "github-actions.yml").read_bytes())
GITLAB = yaml.safe_load((CI / "gitlab-ci.yml").read_bytes())
STEPS = [step for job in GITHUB["jobs"].values() for step in job["steps"]]


def test_no_pull_request_starts_the_github_workflow():
    # YAML 1.1 reads the key `on` as true.
    assert set(GITHUB[True]) == {"push", "schedule", "workflow_dispatch"}
    assert GITHUB["permissions"] == {"contents": "read"}


def test_every_github_job_is_behind_the_check_for_main():
    plan, *others = GITHUB["jobs"].values()
    assert plan["if"] == "github.ref == 'refs/heads/main' && !github.event.repository.fork"
    for job in others:
        assert "plan" in job["needs"]
        assert "if" not in job or "needs.plan.result == 'success'" in job["if"]


def test_no_expression_is_pasted_into_a_shell():
    scripts = [step["run"] for step in STEPS if "run" in step]
    assert len(scripts) == len(GITHUB["jobs"])
    assert not [script for script in scripts if "${{" in script]


def test_only_the_publishing_step_has_a_secret():
    assert [step["run"] for step in STEPS if "secrets." in str(step)] == ["ci/stage.sh publish"]
    assert str(GITHUB).count("secrets.") == 1


def test_gitlab_runs_only_for_the_protected_default_branch():
    never, only = GITLAB["workflow"]["rules"]
    assert never["when"] == "never"
    assert '== "merge_request_event"' in never["if"]
    assert only == {"if": '$CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH && $CI_COMMIT_REF_PROTECTED == "true"'}

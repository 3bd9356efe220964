import subprocess
import sys


def test_a_flow_whose_code_or_command_is_the_users_own_is_started_as_prefect_would():
    code = """if True:
        from uuid import uuid4
        from prefect.client.schemas.objects import FlowRun
        from prefect.client.schemas.responses import DeploymentResponse
        from ddpipe.services.worker import JobConfiguration

        ours, pull = "ddpipe.flows.train.train", [{"prefect.deployments.steps.git_clone": {}}]
        for command, entrypoint, steps in [
            (None, ours, None), (None, ours, pull), (None, "ddpipe.py:mine", None), ("nice engine", ours, None)
        ]:
            job = JobConfiguration(command=command)
            deployment = DeploymentResponse(name="any", flow_id=uuid4(), entrypoint=entrypoint, pull_steps=steps)
            job.prepare_for_flow_run(flow_run=FlowRun(flow_id=uuid4()), deployment=deployment)
            print(job.command.split()[-1])
    """
    started = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert started == ["ddpipe.services.engine", "prefect.engine", "prefect.engine", "engine"]

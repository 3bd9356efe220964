import subprocess
import sys


def test_garbage_is_not_searched_for_while_torch_loads_and_is_collected_often_after_the_first_time():
    code = """if True:
        import gc, weakref
        from ddpipe.haste import collect_less

        class Cycle:
            def __init__(self):
                self.own = self

        def made_until_one_is_freed():
            first, made = weakref.ref(Cycle()), 0
            while first():
                Cycle()
                made += 1
            return made

        collect_less()
        before = gc.get_stats()
        import ddpipe.train.loop
        assert gc.get_stats() == before
        made_until_one_is_freed()
        collect_less()
        assert made_until_one_is_freed() <= 20_001
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)

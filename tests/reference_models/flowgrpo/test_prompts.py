from adapterkit.records import Recipe, Row
from adapterkit.reference_models.flowgrpo.prompts import step_groups
from adapterkit.reference_models.flowgrpo.settings import Settings

ROWS = [Row(str(number)) for number in range(6)]


def groups(step, share=slice(None), seed=0):
    return step_groups(ROWS, Recipe(negative_prompt=" "), Settings(prompts=4, seed=seed), step, share)


def test_every_row_comes_once_before_any_comes_again_and_no_seed_does():
    drawn = [group for step in (1, 2, 3) for group in groups(step)]
    for lap in (drawn[:6], drawn[6:]):
        assert sorted(group.row.prompt for group in lap) == list("012345")
    assert len({seed for group in drawn for seed in group.seeds}) == 12 * Settings.group_size
    assert {group.row.negative_prompt for group in drawn} == {" "}


def test_a_step_follows_from_the_seed_however_the_ranks_share_it():
    assert groups(5, slice(1, None, 2)) == groups(5)[1::2]
    assert groups(5, seed=1) != groups(5)

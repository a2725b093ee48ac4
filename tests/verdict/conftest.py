from itertools import count

import pytest

from sb import api
from sb.runner.importing.logs import import_logs


@pytest.fixture
def judged(tmp_path):
    numbers = count()

    def judge(titles, rows):
        path = tmp_path / f"{next(numbers)}.csv"
        path.write_text("\n".join([titles, *(",".join(map(str, row)) for row in rows)]))
        return api.judge(import_logs("csv", [path], [], None, path.with_suffix("")).path)

    return judge

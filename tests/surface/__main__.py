from tests.surface import SNAPSHOT, describe, differences

present = describe()
breaks, additions = differences(SNAPSHOT.read_text(), present)
SNAPSHOT.write_text(present)
for line in additions + breaks:
    print(line)

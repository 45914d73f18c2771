import csv
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fgreg_plugin.datasets.dataset_index import read_dataset_index
from fgreg_plugin.errors import DataError, MissingFileError

from .own_files import add_images

EXPECTED_ROWS = [('a/my 1.jpg', 'Great Tit'), ('b/2.PNG', 'wren')]


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    return add_images(tmp_path_factory.mktemp('labels'), *dict(EXPECTED_ROWS), 'c.jpg')


def read_index(root, text, encoding='utf-8'):
    (root / 'labels.txt').write_bytes(text.encode(encoding))
    return read_dataset_index(str(root / 'labels.txt'))


@pytest.mark.parametrize(
    'text',
    [
        'a/my 1.jpg Great Tit\nb/2.PNG wren',
        '\ufeffa/my 1.jpg\tGreat Tit\r\n\r\n  b/2.PNG   wren \r\n',
        'path label\n"a/my 1.jpg" "Great Tit"\n# later\n./b/2.PNG wren\nb/2.PNG wren\n',
        'a/my 1.jpg,Great Tit\nb/2.PNG,wren\n',
        'path,label\na/my 1.jpg,Great Tit\nb/2.PNG,wren\n',
        '\ufeff"Label";"Path"\r\n"Great Tit";"a\\my 1.jpg"\r\n;\r\nwren;b\\2.PNG\r\n',
        ',File Name, CLASS ,note\n0,a/my 1.jpg, Great Tit,"x, ""y""\nz"\n1,b/2.PNG,wren\n',
        'sep=;\nMy birds;;\nimage;class_id;class_name\na/my 1.jpg;1;Great Tit\nb/2.PNG;2;wren\n',
        'id\tpath\tlabel\n7\ta/my 1.jpg\tGreat Tit\n8\tb/2.PNG\twren\n',
    ],
)
def test_every_format_gives_the_same_samples(root, text):
    samples, classes, _ = read_index(root, text)
    assert [(s.path, s.label) for s in samples] == [
        (str(root / p), label) for p, label in EXPECTED_ROWS
    ]
    assert classes == ['Great Tit', 'wren']


@given(
    st.text('ab,;"\'|=é山#', min_size=1, max_size=6).filter(lambda s: not s.startswith("'=")),
    st.sampled_from(',;\t'),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_any_label_that_csv_writes_is_read_back(root, label, delimiter, quoting):
    with open(root / 'any.csv', 'w', newline='', encoding='utf-8') as file:
        rows = [('label', 'path'), (label, 'c.jpg'), ('other', 'b/2.PNG')]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert [s.label for s in read_dataset_index(str(root / 'any.csv')).samples] == [label, 'other']


def test_non_contiguous_numeric_labels_sort_by_value(root):
    assert read_index(root, 'c.jpg 10\nb/2.PNG 1\na/my 1.jpg 4.0').classes == ['1', '4', '10']


def test_split_column_and_split_files_agree(root, tmp_path):
    text = 'path,label,split\nc.jpg,x,train\nb/2.PNG,y,Train\na/my 1.jpg,y,valid'
    (tmp_path / 'train.txt').write_text('c.jpg x\nb/2.PNG y')
    (tmp_path / 'val.txt').write_text('a/my 1.jpg y')
    for index in (read_index(root, text), read_dataset_index(str(tmp_path), image_dir=str(root))):
        assert [sample.split for sample in index.samples] == ['train', 'train', 'val']


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('c.jpg x\n\ngone.jpg y', r'labels.txt:3: the image .*gone.jpg does not exist'),
        ('gone.jpg x', '(?s)labels.txt:1: .*`image_dir`'),
        ('c.jpg x\na/my 1.jpg', 'labels.txt:2: expected'),
        ('c.jpg 1 0 0', 'labels.txt:1: .*one label'),
        ('path,label\nc.jpg,x\nb/2.PNG', 'labels.txt:3: .*lacks'),
        ('path,label\nc.jpg,#N/A', 'labels.txt:2: .*lacks'),
        ('path,label\nc.jpg,#REF!', 'labels.txt:2: .*lacks'),
        ('path,label\nc.jpg,#DIV/0!', 'labels.txt:2: .*lacks'),
        ('c.jpg #NAME?', 'labels.txt:1: .*lacks'),
        ('c.jpg x\nb/2.PNG y\x1a', 'labels.txt:2: .*control character'),
        ('id,label\ngone,x', '(?s)labels.txt:2: .*`image_dir`, and each name with its suffix'),
        ('path,label\nc.jpg,Tit, Great', 'labels.txt:2: more than 2 fields'),
        ('path,label\nc.jpg,"x\nb/2.PNG,y', 'labels.txt:2: .*unclosed quote'),
        ('path,label,split\nc.jpg,x,1', "labels.txt:2: the split is '1'"),
        ('path,species,category\nc.jpg,x,y', "labels.txt:1: .*'species' or 'category'"),
        ('Art,Foto\nx,c.jpg\ny,b/2.PNG', 'labels.txt:.*"path" and "label"'),
        ('c.jpg x\nc.jpg y', "labels.txt:2: .*'y'.*'x'.*labels.txt:1"),
        ('c.jpg Wren\nb/2.PNG wren', "labels.txt:2: .*from 'Wren'"),
        ('path,width\nc.jpg,4\nb/2.PNG,8', 'labels.txt:1: .*"path" and "label"'),
        ('c x\nb/2.PNG y', 'labels.txt:1: expected'),
        ('', 'no labelled image'),
        ('path,label,is_test\nc.jpg,x,maybe', "txt:2: .*'maybe' in column 'is_test'"),
        ('path,label,test\nc.jpg,x,0\nb/2.PNG,y,?', r"txt:3: .*'\?' in column 'test'"),
        ('path,label,is_train,is_test\nc.jpg,x,1,1', 'txt:2: .*marked as test and train'),
        ('path,label,valid\nc.jpg,x,1', 'txt:1: the column "valid"'),
        ('path,label,set\nc.jpg,x,train\nb/2.PNG,y,unseen', "txt:3: .*'unseen' in column 'set'"),
        ('path,label,x\nc.jpg,x,train\nb/2.PNG,y,test\na,y,', "txt:4: .*'' in column 'x'"),
        ('path,label,partition\nc.jpg,x,2', "txt:2: .*'2' in column 'partition'"),
        ('path,label,a,b\nc.jpg,x,train,test\nb/2.PNG,y,test,train', "txt:1: .*'a' or 'b'"),
    ],
)
def test_invalid_row_is_reported_with_its_location(root, text, message):
    with pytest.raises(DataError, match=message):
        read_index(root, text)


def test_split_column_is_detected_by_its_values(root):
    text = 'path,label,source,data set\nc.jpg,x,test,train\nb/2.PNG,y,test,train\n'
    samples = read_index(root, text + 'a/my 1.jpg,y,test,Test').samples
    assert [sample.split for sample in samples] == ['train', 'train', 'test']


def test_id_resolves_to_a_unique_image(tmp_path):
    add_images(tmp_path, '1.jpg', '2.png')
    samples = read_index(tmp_path, 'id,breed\n1,x\n2,y').samples
    assert [s.path for s in samples] == [str(tmp_path / '1.jpg'), str(tmp_path / '2.png')]
    with pytest.raises(DataError, match=r'labels.txt:2: 1 could be .*1.jpg or .*1.png'):
        read_index(add_images(tmp_path, '1.png'), 'id,breed\n1,x\n2,y')


def test_other_encodings_are_rejected(root):
    with pytest.raises(DataError, match='not UTF-8'):
        read_index(root, 'c.jpg é', 'cp1252')


def test_is_valid_column_marks_the_validation_images(root):
    text = 'path,label,is_valid\na/my 1.jpg,wren,False\nb/2.PNG,wren,True\nc.jpg,tit,0\n'
    assert [sample.split for sample in read_index(root, text).samples] == ['train', 'val', 'train']


@pytest.mark.parametrize(
    ('header', 'cells', 'expected'),
    [
        ('is_train', '1 1 0', 'test'),
        ('is_training_image', '1.0 1.0 0.0', 'test'),
        ('isTest', 'False false TRUE', 'test'),
        ('"In test set"', 'no no yes', 'test'),
        ('holdout', '  x', 'test'),
        ('is_val', '0 0 1', 'val'),
        ('train,dev,test', '1,0,0 1,0,0 0,1,0', 'val'),
        ('is_train,is_valid', '1,0 1,0 0,0', 'test'),
        ('set', 'train train dev', 'val'),
        ('Usage', 'Training Training PublicTest', 'test'),
        ('group', 'trainset train2017 held-out', 'test'),
        ('split,is_test', 'train,1 train,1 eval,0', 'test'),
        ('set', 'Jungle Fossil Base', 'train'),
        ('vehicle', 'bus train tram', 'train'),
        ('test', 'positive negative negative', 'train'),
        ('test_id,is_invalid,latest', '0,0,0 0,0,0 1,1,1', 'train'),
    ],
)
def test_other_columns_are_read_as_a_split_only_if_they_name_one(root, header, cells, expected):
    rows = zip(('c.jpg,x', 'b/2.PNG,y', 'a/my 1.jpg,y'), cells.split(' '), strict=True)
    text = '\n'.join([f'path,label,{header}', *map(','.join, rows)])
    assert [s.split for s in read_index(root, text).samples] == ['train', 'train', expected]


def test_false_flag_keeps_the_split_of_a_held_out_file(root, tmp_path):
    (tmp_path / 'train.csv').write_text('path,label,is_test\nc.jpg,x,0\nb/2.PNG,y,0')
    (tmp_path / 'dev.csv').write_text('path,label,is_test\na/my 1.jpg,y,0')
    samples = read_dataset_index(str(tmp_path), image_dir=str(root)).samples
    assert [sample.split for sample in samples] == ['val', 'train', 'train']


def test_many_missing_images_give_the_first_few_and_the_count(root):
    text = 'c.jpg x\n' + ''.join(f'{index}.jpg y\n' for index in range(5000))
    with pytest.raises(MissingFileError, match=r'(?s)5,000 of 5,001.*txt:2: ') as caught:
        read_index(root, text)
    assert len(str(caught.value).splitlines()) < 10


@pytest.mark.parametrize('forms', [('e\u0301', '\xe9'), ('\xe9', 'e\u0301')])
def test_paths_and_labels_match_across_unicode_forms(tmp_path, forms):
    on_disk, in_file = forms
    add_images(tmp_path, f'{on_disk}/1.png', '2.png')
    sample = read_index(tmp_path, f'{in_file}/1.png {in_file}\n2.png b').samples[0]
    assert (sample.name, sample.label) == ('\xe9/1.png', '\xe9')
    assert os.path.samefile(sample.path, tmp_path / on_disk / '1.png')


def test_formula_escapes_are_removed_from_table_cells(tmp_path):
    add_images(tmp_path, '-1.png', '2.png', '3.png')
    index = read_index(tmp_path, "path,label\n'-1.png,'-ve\n2.png,'+ve\n3.png,'i'iwi")
    assert [s.label for s in index.samples] == ['-ve', '+ve', "'i'iwi"]
    assert index.samples[0].name == '-1.png'

from setuptools import find_packages, setup

ONNX = [
    'onnx>=1.24',
    'onnxruntime>=1.32; python_version < "3.15"',  # it has no build for 3.15 yet
    'onnxscript>=0.7.2',
]
AUTOATTACK = ['pyautoattack>=0.2']

setup(
    name='fgreg_plugin',
    version='0.4.0',
    description='ACAD and SPS heads for MMPretrain, with robustness evaluation and explanations',
    python_requires='>=3.14',
    packages=[*find_packages(include=['fgreg_*']), 'fgreg_plugin.configs'],
    package_dir={'fgreg_plugin.configs': 'configs'},
    package_data={
        'fgreg_plugin.configs': ['*/*.py', '*/*/*.py'],
        'fgreg_plugin.report': ['*.jinja'],
    },
    install_requires=[
        'adversarial-robustness-toolbox>=1.20.1,<2',
        'filelock>=4.7',
        'jinja2>=3.1.6',
        'matplotlib>=3.11.2',
        'numpy>=2.5.5',  # OpenVINO does not accept 2.6 yet
        'onedl-mmcv>=2.3.6,<2.4',
        'onedl-mmengine>=0.10.12,<1',
        'onedl-mmpretrain>=1.3.6,<2',
        # onedl-mmcv requires opencv-python, which needs libGL. All OpenCV wheels write to cv2/,
        # and pip installs them in reverse order of name, so only this headless one comes last.
        'opencv-contrib-python-headless>=5.1; sys_platform == "linux"',
        'openvino>=2026.5.1',
        'openvino-telemetry>=2026.5.1',  # OpenVINO requires it, and this version can be disabled
        'pillow>=13.1',
        'pillow-heif>=1.10',
        'rich>=15',
        'safetensors>=0.8',
        'scikit-learn>=1.10',
        'scipy>=1.18.1',
        'setuptools>=84.2',  # provides distutils, which MMEngine imports
        'timm>=1.1',
        'torch>=2.16',
        'torchvision>=0.29.2',
        'tqdm>=4.70',
    ],
    extras_require={
        'autoattack': AUTOATTACK,
        'onnx': ONNX,
        'test': [
            *AUTOATTACK,
            *ONNX,
            'grad-cam>=1.5.7',
            'hypothesis>=6.179',
            'mypy>=2.5',
            'pytest>=9.2',
            'pytest-xdist>=3.9',
            'ruff>=0.17.9',
        ],
    },
    entry_points={'console_scripts': ['fgreg=fgreg_launcher:main']},
)

from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Host(_message.Message):
    __slots__ = ("id", "name", "run_id", "tfdist_version")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    TFDIST_VERSION_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    run_id: str
    tfdist_version: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., run_id: _Optional[str] = ..., tfdist_version: _Optional[str] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("host", "members", "exits", "leaving")
    HOST_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    EXITS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    host: Host
    members: _containers.RepeatedScalarFieldContainer[str]
    exits: _containers.RepeatedCompositeFieldContainer[Exit]
    leaving: bool
    def __init__(self, host: _Optional[_Union[Host, _Mapping]] = ..., members: _Optional[_Iterable[str]] = ..., exits: _Optional[_Iterable[_Union[Exit, _Mapping]]] = ..., leaving: bool = ...) -> None: ...

class Exit(_message.Message):
    __slots__ = ("name", "pid", "kind", "reason")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    pid: int
    kind: str
    reason: str
    def __init__(self, name: _Optional[str] = ..., pid: _Optional[int] = ..., kind: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class HeartbeatReply(_message.Message):
    __slots__ = ("state", "reason", "run_id", "lease_seconds", "more_runs")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RUNNING: _ClassVar[HeartbeatReply.State]
        FINISHED: _ClassVar[HeartbeatReply.State]
        FAILED: _ClassVar[HeartbeatReply.State]
    RUNNING: HeartbeatReply.State
    FINISHED: HeartbeatReply.State
    FAILED: HeartbeatReply.State
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MORE_RUNS_FIELD_NUMBER: _ClassVar[int]
    state: HeartbeatReply.State
    reason: str
    run_id: str
    lease_seconds: float
    more_runs: bool
    def __init__(self, state: _Optional[_Union[HeartbeatReply.State, str]] = ..., reason: _Optional[str] = ..., run_id: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., more_runs: bool = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("host", "name", "job", "index", "pid", "port", "protocol")
    HOST_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    host: Host
    name: str
    job: str
    index: int
    pid: int
    port: int
    protocol: int
    def __init__(self, host: _Optional[_Union[Host, _Mapping]] = ..., name: _Optional[str] = ..., job: _Optional[str] = ..., index: _Optional[int] = ..., pid: _Optional[int] = ..., port: _Optional[int] = ..., protocol: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("member", "run_id", "session", "setup", "lease_seconds", "protocol")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    member: str
    run_id: str
    session: str
    setup: str
    lease_seconds: float
    protocol: int
    def __init__(self, member: _Optional[str] = ..., run_id: _Optional[str] = ..., session: _Optional[str] = ..., setup: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., protocol: _Optional[int] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("member", "spaces", "env_attributes")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    ENV_ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    member: str
    spaces: str
    env_attributes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, member: _Optional[str] = ..., spaces: _Optional[str] = ..., env_attributes: _Optional[_Iterable[str]] = ...) -> None: ...

class PrepareReply(_message.Message):
    __slots__ = ("files", "trainer")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    FILES_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    files: _containers.ScalarMap[str, bytes]
    trainer: Trainer
    def __init__(self, files: _Optional[_Mapping[str, bytes]] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ...) -> None: ...

class Trainer(_message.Message):
    __slots__ = ("network_revision", "on_policy", "is_direct")
    NETWORK_REVISION_FIELD_NUMBER: _ClassVar[int]
    ON_POLICY_FIELD_NUMBER: _ClassVar[int]
    IS_DIRECT_FIELD_NUMBER: _ClassVar[int]
    network_revision: int
    on_policy: bool
    is_direct: bool
    def __init__(self, network_revision: _Optional[int] = ..., on_policy: bool = ..., is_direct: bool = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = ("assignments", "dismissals", "newest")
    ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    DISMISSALS_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    assignments: _containers.RepeatedCompositeFieldContainer[Assignment]
    dismissals: _containers.RepeatedCompositeFieldContainer[Dismissal]
    newest: Assignment
    def __init__(self, assignments: _Optional[_Iterable[_Union[Assignment, _Mapping]]] = ..., dismissals: _Optional[_Iterable[_Union[Dismissal, _Mapping]]] = ..., newest: _Optional[_Union[Assignment, _Mapping]] = ...) -> None: ...

class Dismissal(_message.Message):
    __slots__ = ("member", "lane", "refusal")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    member: str
    lane: int
    refusal: str
    def __init__(self, member: _Optional[str] = ..., lane: _Optional[int] = ..., refusal: _Optional[str] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("id", "member", "lane", "follows", "policy_version", "parameter_servers", "envs", "unroll_steps", "episodes", "evaluation", "snapshot_bytes", "variable", "exact_version", "env_state", "noise_correlation", "hindsight_steps", "function", "past_opponents")
    class EnvStateEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSION_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_SERVERS_FIELD_NUMBER: _ClassVar[int]
    ENVS_FIELD_NUMBER: _ClassVar[int]
    UNROLL_STEPS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    EXACT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ENV_STATE_FIELD_NUMBER: _ClassVar[int]
    NOISE_CORRELATION_FIELD_NUMBER: _ClassVar[int]
    HINDSIGHT_STEPS_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    PAST_OPPONENTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    member: str
    lane: int
    follows: int
    policy_version: int
    parameter_servers: _containers.RepeatedCompositeFieldContainer[ParameterServer]
    envs: _containers.RepeatedScalarFieldContainer[int]
    unroll_steps: int
    episodes: EpisodeWork
    evaluation: EvaluationWork
    snapshot_bytes: int
    variable: str
    exact_version: bool
    env_state: _containers.ScalarMap[str, str]
    noise_correlation: float
    hindsight_steps: int
    function: Function
    past_opponents: PastOpponents
    def __init__(self, id: _Optional[int] = ..., member: _Optional[str] = ..., lane: _Optional[int] = ..., follows: _Optional[int] = ..., policy_version: _Optional[int] = ..., parameter_servers: _Optional[_Iterable[_Union[ParameterServer, _Mapping]]] = ..., envs: _Optional[_Iterable[int]] = ..., unroll_steps: _Optional[int] = ..., episodes: _Optional[_Union[EpisodeWork, _Mapping]] = ..., evaluation: _Optional[_Union[EvaluationWork, _Mapping]] = ..., snapshot_bytes: _Optional[int] = ..., variable: _Optional[str] = ..., exact_version: bool = ..., env_state: _Optional[_Mapping[str, str]] = ..., noise_correlation: _Optional[float] = ..., hindsight_steps: _Optional[int] = ..., function: _Optional[_Union[Function, _Mapping]] = ..., past_opponents: _Optional[_Union[PastOpponents, _Mapping]] = ...) -> None: ...

class PastOpponents(_message.Message):
    __slots__ = ("share", "versions", "snapshots")
    class SnapshotsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    SHARE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    share: float
    versions: _containers.RepeatedScalarFieldContainer[int]
    snapshots: _containers.ScalarMap[int, bytes]
    def __init__(self, share: _Optional[float] = ..., versions: _Optional[_Iterable[int]] = ..., snapshots: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class ParameterServer(_message.Message):
    __slots__ = ("index", "host", "port")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    index: int
    host: str
    port: int
    def __init__(self, index: _Optional[int] = ..., host: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class EpisodeWork(_message.Message):
    __slots__ = ("reset_options",)
    RESET_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    reset_options: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, reset_options: _Optional[_Iterable[str]] = ...) -> None: ...

class EvaluationWork(_message.Message):
    __slots__ = ("snapshot", "episodes", "seed", "max_steps", "deterministic", "first_env", "skipped", "longest_episode", "rivals", "is_baseline")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    FIRST_ENV_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    LONGEST_EPISODE_FIELD_NUMBER: _ClassVar[int]
    RIVALS_FIELD_NUMBER: _ClassVar[int]
    IS_BASELINE_FIELD_NUMBER: _ClassVar[int]
    snapshot: bytes
    episodes: int
    seed: _containers.RepeatedScalarFieldContainer[int]
    max_steps: int
    deterministic: bool
    first_env: int
    skipped: int
    longest_episode: int
    rivals: _containers.RepeatedScalarFieldContainer[bytes]
    is_baseline: bool
    def __init__(self, snapshot: _Optional[bytes] = ..., episodes: _Optional[int] = ..., seed: _Optional[_Iterable[int]] = ..., max_steps: _Optional[int] = ..., deterministic: bool = ..., first_env: _Optional[int] = ..., skipped: _Optional[int] = ..., longest_episode: _Optional[int] = ..., rivals: _Optional[_Iterable[bytes]] = ..., is_baseline: bool = ...) -> None: ...

class Function(_message.Message):
    __slots__ = ("id", "graph", "arguments")
    class GraphEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    graph: _containers.ScalarMap[str, bytes]
    arguments: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, id: _Optional[str] = ..., graph: _Optional[_Mapping[str, bytes]] = ..., arguments: _Optional[_Iterable[float]] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("member", "assignment", "policy_version", "unrolls", "outputs", "steps_so_far", "episodes", "sums", "lane", "warnings", "env_restarts")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSION_FIELD_NUMBER: _ClassVar[int]
    UNROLLS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_SO_FAR_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ENV_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    member: str
    assignment: int
    policy_version: int
    unrolls: _containers.RepeatedCompositeFieldContainer[Unrolls]
    outputs: _containers.RepeatedCompositeFieldContainer[Array]
    steps_so_far: int
    episodes: _containers.RepeatedCompositeFieldContainer[Episode]
    sums: _containers.RepeatedCompositeFieldContainer[Sum]
    lane: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    env_restarts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, member: _Optional[str] = ..., assignment: _Optional[int] = ..., policy_version: _Optional[int] = ..., unrolls: _Optional[_Iterable[_Union[Unrolls, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., steps_so_far: _Optional[int] = ..., episodes: _Optional[_Iterable[_Union[Episode, _Mapping]]] = ..., sums: _Optional[_Iterable[_Union[Sum, _Mapping]]] = ..., lane: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., env_restarts: _Optional[_Iterable[str]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("dtype", "shape", "data", "attached_at", "attached_bytes", "is_shifted")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_AT_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_SHIFTED_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    attached_at: int
    attached_bytes: int
    is_shifted: Array
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., attached_at: _Optional[int] = ..., attached_bytes: _Optional[int] = ..., is_shifted: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

class Unrolls(_message.Message):
    __slots__ = ("frames", "finals", "actions", "rewards", "terminated", "truncated", "log_probs", "policy_versions", "initial_state", "discounts", "elapsed", "info", "policy", "kind", "first_column", "env_indices", "track")
    class InfoEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    FINALS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    INITIAL_STATE_FIELD_NUMBER: _ClassVar[int]
    DISCOUNTS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    FIRST_COLUMN_FIELD_NUMBER: _ClassVar[int]
    ENV_INDICES_FIELD_NUMBER: _ClassVar[int]
    TRACK_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Array]
    finals: _containers.RepeatedCompositeFieldContainer[Array]
    actions: _containers.RepeatedCompositeFieldContainer[Array]
    rewards: Array
    terminated: Array
    truncated: Array
    log_probs: Array
    policy_versions: Array
    initial_state: Array
    discounts: Array
    elapsed: Array
    info: _containers.MessageMap[str, Array]
    policy: str
    kind: str
    first_column: int
    env_indices: _containers.RepeatedScalarFieldContainer[int]
    track: Track
    def __init__(self, frames: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., finals: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., actions: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., rewards: _Optional[_Union[Array, _Mapping]] = ..., terminated: _Optional[_Union[Array, _Mapping]] = ..., truncated: _Optional[_Union[Array, _Mapping]] = ..., log_probs: _Optional[_Union[Array, _Mapping]] = ..., policy_versions: _Optional[_Union[Array, _Mapping]] = ..., initial_state: _Optional[_Union[Array, _Mapping]] = ..., discounts: _Optional[_Union[Array, _Mapping]] = ..., elapsed: _Optional[_Union[Array, _Mapping]] = ..., info: _Optional[_Mapping[str, Array]] = ..., policy: _Optional[str] = ..., kind: _Optional[str] = ..., first_column: _Optional[int] = ..., env_indices: _Optional[_Iterable[int]] = ..., track: _Optional[_Union[Track, _Mapping]] = ...) -> None: ...

class Track(_message.Message):
    __slots__ = ("number", "first_step", "states")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    number: int
    first_step: int
    states: Array
    def __init__(self, number: _Optional[int] = ..., first_step: _Optional[int] = ..., states: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

class Episode(_message.Message):
    __slots__ = ("total_reward", "length", "env_index", "info", "policy_returns", "match")
    class InfoEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class PolicyReturnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    TOTAL_REWARD_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    ENV_INDEX_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    POLICY_RETURNS_FIELD_NUMBER: _ClassVar[int]
    MATCH_FIELD_NUMBER: _ClassVar[int]
    total_reward: float
    length: int
    env_index: int
    info: _containers.ScalarMap[str, float]
    policy_returns: _containers.ScalarMap[str, float]
    match: Match
    def __init__(self, total_reward: _Optional[float] = ..., length: _Optional[int] = ..., env_index: _Optional[int] = ..., info: _Optional[_Mapping[str, float]] = ..., policy_returns: _Optional[_Mapping[str, float]] = ..., match: _Optional[_Union[Match, _Mapping]] = ...) -> None: ...

class Match(_message.Message):
    __slots__ = ("side", "opponent", "outcome")
    SIDE_FIELD_NUMBER: _ClassVar[int]
    OPPONENT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    side: str
    opponent: str
    outcome: int
    def __init__(self, side: _Optional[str] = ..., opponent: _Optional[str] = ..., outcome: _Optional[int] = ...) -> None: ...

class Sum(_message.Message):
    __slots__ = ("name", "total", "count")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    name: str
    total: float
    count: int
    def __init__(self, name: _Optional[str] = ..., total: _Optional[float] = ..., count: _Optional[int] = ...) -> None: ...

class IdleRequest(_message.Message):
    __slots__ = ("member", "warnings")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    member: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, member: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class IdleReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("member", "version")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    member: str
    version: int
    def __init__(self, member: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class SnapshotReply(_message.Message):
    __slots__ = ("snapshot",)
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    snapshot: bytes
    def __init__(self, snapshot: _Optional[bytes] = ...) -> None: ...

class Packet(_message.Message):
    __slots__ = ("session", "transitions", "episode_returns", "episode_lengths", "ids", "episode_ids", "copies", "notes")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
    EPISODE_RETURNS_FIELD_NUMBER: _ClassVar[int]
    EPISODE_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    EPISODE_IDS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    session: str
    transitions: Unrolls
    episode_returns: _containers.RepeatedScalarFieldContainer[float]
    episode_lengths: _containers.RepeatedScalarFieldContainer[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    episode_ids: _containers.RepeatedScalarFieldContainer[int]
    copies: _containers.RepeatedCompositeFieldContainer[DecisionCopy]
    notes: _containers.RepeatedCompositeFieldContainer[Note]
    def __init__(self, session: _Optional[str] = ..., transitions: _Optional[_Union[Unrolls, _Mapping]] = ..., episode_returns: _Optional[_Iterable[float]] = ..., episode_lengths: _Optional[_Iterable[int]] = ..., ids: _Optional[_Iterable[int]] = ..., episode_ids: _Optional[_Iterable[int]] = ..., copies: _Optional[_Iterable[_Union[DecisionCopy, _Mapping]]] = ..., notes: _Optional[_Iterable[_Union[Note, _Mapping]]] = ...) -> None: ...

class DecisionCopy(_message.Message):
    __slots__ = ("id", "holder", "stream", "clock", "idle_seconds", "expires", "frame", "action", "log_prob", "session", "version", "reward", "sequel", "is_midway")
    ID_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    LOG_PROB_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    SEQUEL_FIELD_NUMBER: _ClassVar[int]
    IS_MIDWAY_FIELD_NUMBER: _ClassVar[int]
    id: int
    holder: str
    stream: int
    clock: float
    idle_seconds: float
    expires: float
    frame: bytes
    action: bytes
    log_prob: float
    session: str
    version: int
    reward: float
    sequel: Sequel
    is_midway: bool
    def __init__(self, id: _Optional[int] = ..., holder: _Optional[str] = ..., stream: _Optional[int] = ..., clock: _Optional[float] = ..., idle_seconds: _Optional[float] = ..., expires: _Optional[float] = ..., frame: _Optional[bytes] = ..., action: _Optional[bytes] = ..., log_prob: _Optional[float] = ..., session: _Optional[str] = ..., version: _Optional[int] = ..., reward: _Optional[float] = ..., sequel: _Optional[_Union[Sequel, _Mapping]] = ..., is_midway: bool = ...) -> None: ...

class Sequel(_message.Message):
    __slots__ = ("frame", "terminated", "successor", "clock")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    SUCCESSOR_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    frame: bytes
    terminated: bool
    successor: int
    clock: float
    def __init__(self, frame: _Optional[bytes] = ..., terminated: bool = ..., successor: _Optional[int] = ..., clock: _Optional[float] = ...) -> None: ...

class Note(_message.Message):
    __slots__ = ("clock", "id", "stream", "reward", "expires", "end")
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    clock: float
    id: int
    stream: int
    reward: float
    expires: float
    end: Sequel
    def __init__(self, clock: _Optional[float] = ..., id: _Optional[int] = ..., stream: _Optional[int] = ..., reward: _Optional[float] = ..., expires: _Optional[float] = ..., end: _Optional[_Union[Sequel, _Mapping]] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("name", "size", "offset", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    offset: int
    data: bytes
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Received(_message.Message):
    __slots__ = ("name", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class FeedRequest(_message.Message):
    __slots__ = ("member", "sender", "has_fallback", "packet", "asks_to_save", "held", "download", "piece_bytes", "comparisons", "reported_until", "posted_until", "settled", "waits")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    HAS_FALLBACK_FIELD_NUMBER: _ClassVar[int]
    PACKET_FIELD_NUMBER: _ClassVar[int]
    ASKS_TO_SAVE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMPARISONS_FIELD_NUMBER: _ClassVar[int]
    REPORTED_UNTIL_FIELD_NUMBER: _ClassVar[int]
    POSTED_UNTIL_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    member: str
    sender: str
    has_fallback: bool
    packet: Piece
    asks_to_save: bool
    held: _containers.RepeatedScalarFieldContainer[str]
    download: Received
    piece_bytes: int
    comparisons: _containers.RepeatedCompositeFieldContainer[Comparison]
    reported_until: float
    posted_until: float
    settled: _containers.RepeatedScalarFieldContainer[int]
    waits: bool
    def __init__(self, member: _Optional[str] = ..., sender: _Optional[str] = ..., has_fallback: bool = ..., packet: _Optional[_Union[Piece, _Mapping]] = ..., asks_to_save: bool = ..., held: _Optional[_Iterable[str]] = ..., download: _Optional[_Union[Received, _Mapping]] = ..., piece_bytes: _Optional[int] = ..., comparisons: _Optional[_Iterable[_Union[Comparison, _Mapping]]] = ..., reported_until: _Optional[float] = ..., posted_until: _Optional[float] = ..., settled: _Optional[_Iterable[int]] = ..., waits: bool = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("incumbent", "challenger", "totals", "counts", "missing", "lowest", "highest", "began", "ended", "block_seconds", "coverage")
    INCUMBENT_FIELD_NUMBER: _ClassVar[int]
    CHALLENGER_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    LOWEST_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    incumbent: str
    challenger: str
    totals: _containers.RepeatedScalarFieldContainer[float]
    counts: _containers.RepeatedScalarFieldContainer[int]
    missing: _containers.RepeatedScalarFieldContainer[int]
    lowest: float
    highest: float
    began: float
    ended: float
    block_seconds: float
    coverage: Coverage
    def __init__(self, incumbent: _Optional[str] = ..., challenger: _Optional[str] = ..., totals: _Optional[_Iterable[float]] = ..., counts: _Optional[_Iterable[int]] = ..., missing: _Optional[_Iterable[int]] = ..., lowest: _Optional[float] = ..., highest: _Optional[float] = ..., began: _Optional[float] = ..., ended: _Optional[float] = ..., block_seconds: _Optional[float] = ..., coverage: _Optional[_Union[Coverage, _Mapping]] = ...) -> None: ...

class Coverage(_message.Message):
    __slots__ = ("offers", "lowest", "highest")
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    LOWEST_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_FIELD_NUMBER: _ClassVar[int]
    offers: _containers.RepeatedScalarFieldContainer[int]
    lowest: _containers.RepeatedScalarFieldContainer[float]
    highest: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, offers: _Optional[_Iterable[int]] = ..., lowest: _Optional[_Iterable[float]] = ..., highest: _Optional[_Iterable[float]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("incumbent", "challengers", "has_learner", "group_size", "block_seconds", "seed", "keeps_episodes", "settling_seconds", "shares_streams", "coverage")
    INCUMBENT_FIELD_NUMBER: _ClassVar[int]
    CHALLENGERS_FIELD_NUMBER: _ClassVar[int]
    HAS_LEARNER_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    KEEPS_EPISODES_FIELD_NUMBER: _ClassVar[int]
    SETTLING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARES_STREAMS_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    incumbent: str
    challengers: _containers.RepeatedScalarFieldContainer[str]
    has_learner: bool
    group_size: int
    block_seconds: float
    seed: int
    keeps_episodes: bool
    settling_seconds: float
    shares_streams: bool
    coverage: Coverage
    def __init__(self, incumbent: _Optional[str] = ..., challengers: _Optional[_Iterable[str]] = ..., has_learner: bool = ..., group_size: _Optional[int] = ..., block_seconds: _Optional[float] = ..., seed: _Optional[int] = ..., keeps_episodes: bool = ..., settling_seconds: _Optional[float] = ..., shares_streams: bool = ..., coverage: _Optional[_Union[Coverage, _Mapping]] = ...) -> None: ...

class FeedReply(_message.Message):
    __slots__ = ("taken", "saved", "dropped", "is_full", "upload", "plan", "download", "content", "newest_version", "promoted_version", "pinned", "deployment", "outcomes", "heard_until", "has_peers")
    class Download(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PROGRAM: _ClassVar[FeedReply.Download]
        LEARNER: _ClassVar[FeedReply.Download]
        FROZEN: _ClassVar[FeedReply.Download]
    PROGRAM: FeedReply.Download
    LEARNER: FeedReply.Download
    FROZEN: FeedReply.Download
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    IS_FULL_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    NEWEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    PROMOTED_VERSION_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    HEARD_UNTIL_FIELD_NUMBER: _ClassVar[int]
    HAS_PEERS_FIELD_NUMBER: _ClassVar[int]
    taken: int
    saved: int
    dropped: int
    is_full: bool
    upload: Received
    plan: Plan
    download: Piece
    content: FeedReply.Download
    newest_version: int
    promoted_version: int
    pinned: bool
    deployment: str
    outcomes: _containers.RepeatedCompositeFieldContainer[DecisionCopy]
    heard_until: float
    has_peers: bool
    def __init__(self, taken: _Optional[int] = ..., saved: _Optional[int] = ..., dropped: _Optional[int] = ..., is_full: bool = ..., upload: _Optional[_Union[Received, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., download: _Optional[_Union[Piece, _Mapping]] = ..., content: _Optional[_Union[FeedReply.Download, str]] = ..., newest_version: _Optional[int] = ..., promoted_version: _Optional[int] = ..., pinned: bool = ..., deployment: _Optional[str] = ..., outcomes: _Optional[_Iterable[_Union[DecisionCopy, _Mapping]]] = ..., heard_until: _Optional[float] = ..., has_peers: bool = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("change", "version", "run_id")
    class Change(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSPECIFIED: _ClassVar[PinRequest.Change]
        PIN: _ClassVar[PinRequest.Change]
        ROLL_BACK: _ClassVar[PinRequest.Change]
        RELEASE: _ClassVar[PinRequest.Change]
    UNSPECIFIED: PinRequest.Change
    PIN: PinRequest.Change
    ROLL_BACK: PinRequest.Change
    RELEASE: PinRequest.Change
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    change: PinRequest.Change
    version: int
    run_id: str
    def __init__(self, change: _Optional[_Union[PinRequest.Change, str]] = ..., version: _Optional[int] = ..., run_id: _Optional[str] = ...) -> None: ...

class PinReply(_message.Message):
    __slots__ = ("version", "pinned", "newest_version", "deployment", "pins_fallback")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    NEWEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_FIELD_NUMBER: _ClassVar[int]
    PINS_FALLBACK_FIELD_NUMBER: _ClassVar[int]
    version: int
    pinned: bool
    newest_version: int
    deployment: str
    pins_fallback: bool
    def __init__(self, version: _Optional[int] = ..., pinned: bool = ..., newest_version: _Optional[int] = ..., deployment: _Optional[str] = ..., pins_fallback: bool = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

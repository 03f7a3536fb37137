"""Correct jobs whose ranks hold different parts of a model, or rightly share their data."""

import pytest
from support.training import DATA, passes


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD"])
def test_fsdp(project, strategy):
    body = f"""
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy

        torch.manual_seed(0)
        sharded = FSDP(net(), device_id=torch.device("cpu"), sharding_strategy=ShardingStrategy.{strategy})
        fit(sharded, batches(split_loader(rows())))
        dist.all_reduce(evaluate(sharded, split_loader(rows(32, seed=2))))
    """
    passes(project, body)


@pytest.mark.parametrize(
    ("mesh", "ranks_per_node"), [("(2,)", 1), ("(2, 2), mesh_dim_names=('copies', 'shards')", 2)], ids=["fsdp2", "hsdp"]
)
def test_fully_shard(project, mesh, ranks_per_node):
    body = f"""
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        sharded, mesh = net(), dist.init_device_mesh("cpu", {mesh})
        for unit in sharded[0], sharded:
            fully_shard(unit, mesh=mesh)
        fit(sharded, batches(split_loader(rows())))
        dist.all_reduce(evaluate(sharded, split_loader(rows(32, seed=2))))
    """
    passes(project, body, ranks_per_node=ranks_per_node)


def test_a_weight_whose_data_ptr_is_a_number_as_accelerate_makes_for_fsdp2(project):
    body = """
        model = DDP(net())
        model.module[0].bias.data_ptr = 7
        optimizer = sgd(model)
        for x, y in batches(split_loader(rows())):
            dist.all_reduce(torch.tensor(step(model, optimizer, x, y)))
    """
    passes(project, body)


def test_zero_redundancy_optimizer(project):
    body = """
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = DDP(net())
        fit(model, batches(split_loader(rows())), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    """
    passes(project, body)


TENSOR_PARALLEL = """
        class Summed(torch.autograd.Function):
            @staticmethod
            def forward(context, part, group):
                dist.all_reduce(part := part.clone(), group=group)
                return part

            @staticmethod
            def backward(context, gradient):
                return gradient, None

        class Slice(nn.Module):
            def __init__(self, group):
                super().__init__()
                self.group, self.columns, self.rows = group, nn.Linear(8, 8), nn.Linear(8, 2, bias=False)
                self.bias = nn.Parameter(torch.zeros(2))

            def forward(self, x):
                return Summed.apply(self.rows(self.columns(x).relu()), self.group) + self.bias
"""


def test_tensor_parallelism_by_hand(project):
    body = """
        torch.manual_seed(RANK)
        loader = DataLoader(rows(), 8, shuffle=True, generator=torch.Generator().manual_seed(0))
        fit(Slice(None), batches(loader))
    """
    passes(project, TENSOR_PARALLEL + body, judged=())


def test_columns_that_are_gathered_on_simulated_gpus(project):
    """The simulation flattens what is gathered, and the probe must still see that it is a layer's output."""
    body = """
        class Columns(nn.Linear):
            def forward(self, x):
                own = super().forward(x)
                dist.all_gather_into_tensor(whole := torch.empty(2 * len(x), 1), own.detach())
                return torch.cat([own if rank == RANK else part for rank, part in enumerate(whole.chunk(2))], 1)

        torch.manual_seed(RANK)
        fit(Columns(8, 1), batches(DataLoader(rows(), 8)))
    """
    passes(project, body, judged=(), gpus="simulated")


def test_tensor_parallelism_by_hand_inside_ddp(project):
    body = """
        torch.manual_seed(RANK)
        data, mesh = rows(), dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        part = DDP(Slice(mesh.get_group("tp")), process_group=mesh.get_group("dp"))
        fit(part, batches(DataLoader(data, 8, sampler=DistributedSampler(data, 2, mesh.get_local_rank("dp")))))
    """
    passes(project, TENSOR_PARALLEL + body, ranks_per_node=2)


def test_torchs_tensor_parallelism(project):
    body = """
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        torch.manual_seed(0)
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        part = parallelize_module(net().append(nn.Linear(2, 2)), dist.init_device_mesh("cpu", (2,)), plan)
        fit(part, batches(DataLoader(rows(32), 8, shuffle=True)))
    """
    passes(project, body, judged=())


def test_torchs_tensor_parallelism_inside_fsdp(project):
    body = """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        torch.manual_seed(0)
        data, mesh = rows(32), dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        part = parallelize_module(net(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(part, mesh=mesh["dp"])
        fit(part, batches(DataLoader(data, 8, sampler=DistributedSampler(data, 2, mesh.get_local_rank("dp")))))
    """
    passes(project, body, judged=DATA, ranks_per_node=2)


@pytest.mark.parametrize("pipelines", [1, 2])
def test_pipeline_parallelism_by_hand(project, pipelines):
    """The stages have the same shapes, and each loads the same batches."""
    body = """
        torch.manual_seed(RANK)
        data, stage = rows(), nn.Linear(8, 8)
        if WORLD > 2:
            stage = DDP(stage, process_group=[dist.new_group([0, 2]), dist.new_group([1, 3])][RANK % 2])
        optimizer, passed = sgd(stage), torch.empty(8, 8)
        for x, y in batches(DataLoader(data, 8, sampler=DistributedSampler(data, WORLD // 2, RANK // 2))):
            if RANK % 2 == 0:
                optimizer.zero_grad()
                dist.send((hidden := stage(x)).detach(), RANK + 1)
                dist.recv(passed, RANK + 1)
                hidden.backward(passed)
                optimizer.step()
            else:
                dist.recv(passed, RANK - 1)
                step(stage, optimizer, hidden := passed.clone().requires_grad_(), y)
                dist.send(hidden.grad, RANK - 1)
    """
    passes(project, body, judged=("replicas",) * (pipelines > 1), ranks_per_node=pipelines)


def test_torchs_pipeline_parallelism(project):
    body = """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        torch.manual_seed(0)
        stage = nn.Linear(8, 8)
        schedule = ScheduleGPipe(PipelineStage(stage, RANK, WORLD, torch.device("cpu")), 2, loss_fn=F.cross_entropy)
        optimizer = sgd(stage)
        for x, y in batches(DataLoader(rows(32), 8, shuffle=True)):
            optimizer.zero_grad()
            schedule.step(x) if RANK == 0 else schedule.step(target=y)
            optimizer.step()
    """
    passes(project, body, judged=())


def test_each_rank_takes_a_part_of_every_sequence(project):
    body = """
        torch.manual_seed(0)
        model = DDP(nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50), nn.Flatten(0, 1)))
        loader = DataLoader(torch.randint(50, (32, 17)), 4, shuffle=True)
        mine = slice(8 * RANK, 8 * RANK + 8)
        fit(model, ((tokens[:, mine], tokens[:, 1:][:, mine].flatten()) for tokens in batches(loader)))
    """
    passes(project, body)


def test_experts_that_ddp_is_told_to_leave_alone(project):
    body = """
        from torch.distributed.nn.functional import all_to_all_single

        class Expert(nn.Linear):
            def forward(self, z):
                done = super().forward(all_to_all_single(torch.empty_like(z), z))
                return all_to_all_single(torch.empty_like(z), done)

        torch.manual_seed(RANK)
        mixture = net(Expert(16, 16))
        DDP._set_params_and_buffers_to_ignore_for_model(mixture, ["1.weight", "1.bias"])
        fit(DDP(mixture), batches(split_loader(rows())))
    """
    passes(project, body)


def test_a_classifier_whose_classes_are_split_among_the_ranks(project):
    body = """
        from torch.distributed.nn.functional import all_gather

        torch.manual_seed(RANK)
        model, classes = DDP(nn.Linear(8, 4)), nn.Linear(4, 1)
        optimizer = sgd(nn.ModuleList([model, classes]))

        def logits(x):
            return torch.cat(all_gather(classes(torch.cat(all_gather(model(x))))), 1).chunk(WORLD)[RANK]

        for x, y in batches(split_loader(rows())):
            step(logits, optimizer, x, y)
    """
    passes(project, body)


def test_two_teams_each_train_their_own_model_on_all_rows(project):
    body = """
        data, (team, _) = rows(), dist.new_subgroups(2)
        own = DDP(net(), process_group=team)
        loader = DataLoader(data, 8, sampler=DistributedSampler(data, 2, dist.get_rank(team)))
        fit(own, batches(loader), sgd(own, lr=0.1 / (1 + RANK // 2)))
    """
    passes(project, body, ranks_per_node=2)


def test_an_offloaded_optimizer_that_steps_a_flat_share_with_a_gradient_buffer(project):
    body = """
        torch.manual_seed(0)
        model = net()
        flat = lambda tensors: torch.cat([each.detach().reshape(-1) for each in tensors])
        share = nn.Parameter(flat(model.parameters()).chunk(WORLD)[RANK].clone())
        optimizer, share.grad = torch.optim.Adam([share]), torch.zeros_like(share)
        for x, y in batches(split_loader(rows())):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            dist.all_reduce(whole := flat(each.grad for each in model.parameters()))
            share.grad.copy_(whole.chunk(WORLD)[RANK] / WORLD)
            optimizer.step()
            dist.all_gather_into_tensor(whole, share.detach())
            nn.utils.vector_to_parameters(whole, model.parameters())
    """
    assert "the replicas agree" in passes(project, body).result.check("replicas").summary

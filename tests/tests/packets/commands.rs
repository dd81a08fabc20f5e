//! The `apilb_command` program, run as the agent runs it.

use aya::{
    maps::{Array, HashMap, Map, MapData, MapInfo},
    programs::loaded_programs,
};
use lb_common::{
    layout::{AgentCommand, Backend, COMMAND_OFFSET, ConntrackEntry, MAX_FRONTENDS, Pool, Verb},
    net::{Endpoint, Hop},
    tcp::StateFlags,
};
use testbed::{Family, Program, Wire};

use crate::{frame::mac, rig::Rig};

fn program_id(rig: &Rig) -> u64 {
    rig.agent.counter("programs/apilb_command")
}

/// Runs a command, given as its bytes, and returns whether it took effect.
fn execute_bytes(rig: &Rig, command: &[u8]) -> bool {
    let frame = [&[0; COMMAND_OFFSET], command].concat();
    Program::by_id(program_id(rig)).run(&frame, &[0; 48], 0).unwrap().0 == 1
}

fn execute(rig: &Rig, command: &AgentCommand) -> bool {
    execute_bytes(rig, bytemuck::bytes_of(command))
}

/// What the `POOL_COPY` map holds. It has no pin, so it is found among the program's maps.
fn copied_pool(rig: &Rig) -> Pool {
    let id = program_id(rig);
    let program = loaded_programs().flatten().find(|info| u64::from(info.id()) == id).unwrap();
    let is_copy = |&id: &u32| MapInfo::from_id(id).unwrap().name() == b"POOL_COPY";
    let id = program.map_ids().unwrap().unwrap().into_iter().find(is_copy).unwrap();
    let map: Array<_, Pool> = Map::Array(MapData::from_id(id).unwrap()).try_into().unwrap();
    map.get(&0, 0).unwrap()
}

#[test]
fn each_frontends_pool_can_be_copied() {
    let rig = Rig::new(Wire::Tc, Family::V4, "");
    let frontends: HashMap<_, Endpoint, u32> = rig.map("FRONTENDS").try_into().unwrap();
    let backends: Array<_, Backend> = rig.map("BACKENDS").try_into().unwrap();
    let services = [
        (rig.lab.frontend(), rig.backend(), 1),
        (rig.lab.node(443), rig.lab.node(7443), 1),
        (rig.routed_frontend(), rig.backend(), 0),
    ];
    for (frontend, backend, local) in services {
        let number = frontends.get(&frontend.into(), 0).unwrap();
        assert!(execute(&rig, &AgentCommand::copy_pool(number)), "{frontend}");
        let pool = copied_pool(&rig);
        let candidate = backends.get(&pool.candidates[0].backend.into(), 0).unwrap();
        assert_eq!((pool.candidate_count, pool.local), (1, local), "{frontend}");
        assert_eq!(candidate.endpoint, backend.into());
    }

    let last = copied_pool(&rig);
    for absent in [3, MAX_FRONTENDS, u32::MAX] {
        assert!(!execute(&rig, &AgentCommand::copy_pool(absent)), "frontend {absent}");
    }
    assert_eq!(copied_pool(&rig), last);
}

#[test]
fn each_verb_changes_only_the_connection_that_it_names() {
    let rig = Rig::new(Wire::Tc, Family::V4, "");
    let flow = rig.connect(&rig.syn(40_000));
    let (slot, entry) = rig.entry(&flow.sent);
    let run = |verb, slot, entry| execute(&rig, &AgentCommand::new(verb, slot, entry));

    let mut unknown = bytemuck::bytes_of(&AgentCommand::new(Verb::Abort, slot, entry)).to_vec();
    unknown[..4].fill(0xff);
    assert!(!execute_bytes(&rig, &unknown), "an unknown verb took effect");
    let stale = ConntrackEntry { state: entry.state.freed(), ..entry };
    for verb in [Verb::Abort, Verb::Release, Verb::Refresh] {
        assert!(!run(verb, slot, stale), "{verb:?} ignored the generation");
    }

    let client_hop = Hop { neighbour: mac(77).into(), ..entry.client_hop };
    assert!(run(Verb::Refresh, slot, ConntrackEntry { client_hop, ..entry }));
    let refreshed = rig.entry(&flow.sent).1;
    assert!(refreshed.state.contains(StateFlags::REPLICA) && refreshed.client_hop == client_hop);
    assert_ne!(refreshed.hop_epoch, entry.hop_epoch, "the guess counts for more than the routes");

    assert!(run(Verb::Abort, slot, entry));
    assert!(!run(Verb::Refresh, slot, entry), "an aborted connection was refreshed");
    rig.assert_refuses(&flow.sent, "backend_lost");

    let replica = ConntrackEntry { state: StateFlags::REPLICA.into(), ..entry };
    assert!(!run(Verb::Insert, 0, replica), "a tuple was inserted twice");
    assert!(run(Verb::Release, slot, entry));
    assert_eq!(rig.entries(), 0);
    assert!(run(Verb::Insert, 0, replica));
    rig.assert_alive(&flow);
    assert_eq!(rig.agent.counter("connections"), 1);
}

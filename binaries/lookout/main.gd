extends Node
## Serves `--arenas=N` yards over the protocol of Godot RL Agents, so that this project needs no plugin.
## A step is one frame: the cameras have drawn the yards by the time that the next one begins.

const Yard := preload("res://yard.gd")

var yards: Array[Yard] = []
var trainer := StreamPeerTCP.new()
var reply := {}  # to be sent with the next frame's pictures


func _ready() -> void:
	seed(flag("env_seed", 1))
	for index in flag("arenas", 4):
		yards.append(Yard.new())
		add_child(yards[-1])
	trainer.connect_to_host("127.0.0.1", flag("port", 11008))
	while trainer.poll() == OK and trainer.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		OS.delay_msec(1)
	trainer.set_no_delay(true)


func _process(_delta: float) -> void:
	if reply:
		reply["obs"] = []
		for yard in yards:
			for picture in yard.pictures():
				reply["obs"].append({"camera_2d": picture.get_data().hex_encode()})
		trainer.put_string(JSON.stringify(reply))
	reply = {}
	while not reply:
		var order = receive()
		match order.get("type"):
			"handshake":
				pass
			"env_info":
				trainer.put_string(JSON.stringify(description()))
			"reset":
				for yard in yards:
					yard.restart()
				reply = {"type": "reset"}
			"action":
				reply = step(order["action"])
			_:
				get_tree().quit()
				return


func flag(name: String, default: int) -> int:
	for word in OS.get_cmdline_args():
		if word.begins_with("--%s=" % name):
			return word.get_slice("=", 1).to_int()
	return default


func receive() -> Dictionary:
	if trainer.get_status() != StreamPeerTCP.STATUS_CONNECTED:
		return {}
	var header := trainer.get_data(4)  # waits
	if header[0] != OK:
		return {}
	return JSON.parse_string(trainer.get_utf8_string(header[1].decode_u32(0)))


func description() -> Dictionary:
	var about := {"type": "env_info", "agent_policy_names": [], "observation_space": [], "action_space": []}
	for index in yards.size() * Yard.CAMERAS:
		about["agent_policy_names"].append("camera")
		about["observation_space"].append({"camera_2d": {"size": [3, Yard.SIZE, Yard.SIZE], "space": "box"}})
		about["action_space"].append({"pan": {"size": Yard.TURNS.size(), "action_type": "discrete"}})
	about["n_agents"] = yards.size() * Yard.CAMERAS
	return about


func step(actions: Array) -> Dictionary:
	var result := {"type": "step", "reward": [], "done": [], "info": []}
	for index in yards.size():
		var own := actions.slice(index * Yard.CAMERAS, (index + 1) * Yard.CAMERAS)
		var reward := yards[index].step(own.map(func(action): return int(action["pan"])))
		var is_over := yards[index].steps == Yard.EPISODE_STEPS
		if is_over:
			yards[index].restart()
		for camera in Yard.CAMERAS:
			result["reward"].append(reward)
			result["done"].append(is_over)
			result["info"].append({"TimeLimit.truncated": is_over})
	return result

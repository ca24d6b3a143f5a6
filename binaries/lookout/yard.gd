extends Node
## Two cameras on a mast, and two visitors who walk around it. The team earns half a point a step for each
## visitor that is near the middle of some camera's picture, so the cameras must not follow the same one.

const CAMERAS := 2
const SIZE := 64  # pixels
const EPISODE_STEPS := 32
# Angles are in degrees.
const TURNS := [0.0, 20.0, -20.0]
const FIELD_OF_VIEW := 100.0
const WATCHED := 15.0  # the furthest from a camera's axis that a visitor counts
const FASTEST := 6.0  # a visitor's pace around the mast, per step
const DISTANCE := 4.0
const COLOURS := [Color.RED, Color.BLUE]

var steps := 0
var world := World3D.new()  # its own, so that no camera sees another yard
var cameras: Array[Camera3D] = []
var visitors: Array[Node3D] = []  # each is a pivot at the mast
var paces := [0.0, 0.0]


func _ready() -> void:
	world.environment = Environment.new()
	world.environment.background_mode = Environment.BG_COLOR
	world.environment.background_color = Color.LIGHT_GRAY
	for index in CAMERAS:
		var view := SubViewport.new()
		view.size = Vector2i(SIZE, SIZE)
		view.world_3d = world
		view.render_target_update_mode = SubViewport.UPDATE_ALWAYS
		add_child(view)
		cameras.append(Camera3D.new())
		cameras[-1].fov = FIELD_OF_VIEW
		cameras[-1].position.y = 1.2 + 0.4 * index
		view.add_child(cameras[-1])
	var scene := cameras[0].get_parent()
	var ground := PlaneMesh.new()
	ground.size = Vector2(60, 60)
	scene.add_child(painted(ground, Color.DARK_SEA_GREEN))
	for colour in COLOURS:
		var shape := CapsuleMesh.new()
		shape.radial_segments = 8
		shape.rings = 2
		var body := painted(shape, colour)
		body.position = Vector3(0, 1, -DISTANCE)
		visitors.append(Node3D.new())
		visitors[-1].add_child(body)
		scene.add_child(visitors[-1])


func painted(mesh: PrimitiveMesh, colour: Color) -> MeshInstance3D:
	var paint := StandardMaterial3D.new()
	paint.albedo_color = colour
	paint.shading_mode = BaseMaterial3D.SHADING_MODE_UNSHADED
	mesh.material = paint
	var body := MeshInstance3D.new()
	body.mesh = mesh
	return body


func restart() -> void:
	steps = 0
	for node in cameras + visitors:
		node.rotation.y = randf_range(-PI, PI)
	paces = paces.map(func(_pace): return randf_range(-FASTEST, FASTEST))


## Turns the cameras and moves the visitors. Returns the team's reward.
func step(choices: Array) -> float:
	steps += 1
	for index in CAMERAS:
		cameras[index].rotation.y += deg_to_rad(TURNS[choices[index]])
	var watched := 0.0
	for index in visitors.size():
		visitors[index].rotation.y += deg_to_rad(paces[index])
		if cameras.any(func(camera): return angle_between(camera, visitors[index]) <= WATCHED):
			watched += 1
	return watched / visitors.size()


func angle_between(one: Node3D, other: Node3D) -> float:
	return absf(rad_to_deg(angle_difference(one.rotation.y, other.rotation.y)))


func pictures() -> Array:
	return cameras.map(func(camera): return camera.get_viewport().get_texture().get_image())

// Package paths names the files of a machine that runs the image.
package paths

// In the root file system.
const (
	// Init is a link to Berth.
	Init  = "/usr/sbin/init"
	Berth = "/usr/bin/berth"
	// BuildTime holds the Unix time at which the image was built.
	BuildTime = "/usr/lib/berth/build-time"
	// Release describes the build, and Kubernetes has a directory for each version that it carries.
	Release    = "/usr/lib/berth/release.json"
	Kubernetes = "/usr/lib/berth/kubernetes"
	// Root is the dm-verity device that the root is mounted from.
	Root = "/dev/dm-0"
)

// In memory.
const (
	Run        = "/run/berth-init"
	Socket     = Run + "/control.sock"
	ResolvConf = "/run/resolv.conf"
	// Files is where /etc/berth leads.
	Files = "/run/berth-files"
	// ESP is mounted only while an update reads or changes it.
	ESP = "/run/berth-esp"
	// OtherRoot is mounted only while programs are copied or run from it.
	OtherRoot = "/run/berth-other"
)

// On the data partition.
const (
	Data = "/var"

	// State is the daemon's directory.
	State           = "/var/lib/berth"
	Stamp           = State + "/berth.json"
	Config          = State + "/config.json"
	AdminKubeconfig = State + "/admin.kubeconfig"

	// Machine is PID 1's directory.
	Machine = "/var/lib/berth-init"
	HostKey = Machine + "/ssh_host_ed25519_key"
	Clock   = Machine + "/clock"

	// Stored holds all that has a stored format, and Update what an update needs to put that back.
	Stored = "/var/lib"
	Update = "/var/berth-update"
	// KubernetesCache is where the daemon looks for the versions that the root does not carry, and NodesCache for their nodes' programs.
	KubernetesCache = "/var/cache/berth/kubernetes"
	NodesCache      = "/var/cache/berth/nodes/x86_64"

	Logs      = "/var/log/berth"
	InitLog   = Logs + "/init.log"
	DaemonLog = Logs + "/daemon.log"
)

// Package paths names the files of a machine that runs the image.
package paths

// In the root file system.
const (
	// Init is a link to Berth.
	Init  = "/usr/sbin/init"
	Berth = "/usr/bin/berth"
	// BuildTime holds the Unix time at which the image was built.
	BuildTime = "/usr/lib/berth/build-time"
	// Root is the dm-verity device that the root is mounted from.
	Root = "/dev/dm-0"
)

// In memory.
const (
	Run        = "/run/berth-init"
	Socket     = Run + "/control.sock"
	ResolvConf = "/run/resolv.conf"
)

// On the data partition.
const (
	Data = "/var"

	// State is the daemon's directory.
	State           = "/var/lib/berth"
	Config          = State + "/config.json"
	AdminKubeconfig = State + "/admin.kubeconfig"

	// Machine is PID 1's directory.
	Machine = "/var/lib/berth-init"
	HostKey = Machine + "/ssh_host_ed25519_key"
	Clock   = Machine + "/clock"
	// Handed holds the sha256 of the configuration that the daemon was last handed.
	Handed = Machine + "/handed.sha256"

	Logs      = "/var/log/berth"
	InitLog   = Logs + "/init.log"
	DaemonLog = Logs + "/daemon.log"
)

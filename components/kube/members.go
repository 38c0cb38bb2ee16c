//go:build linux

package kube

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/berth/berth/components/kube/hosting"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/netns"
)

// Member names one program of a control plane.
type Member string

// The members, and Audit, which has a log but no process.
const (
	APIServer         Member = "kube-apiserver"
	ControllerManager Member = "kube-controller-manager"
	Scheduler         Member = "kube-scheduler"
	Audit             Member = "audit"
)

// Members returns the members in the order in which they start.
func Members() []Member { return []Member{APIServer, ControllerManager, Scheduler} }

const (
	serviceAddress = "10.43.0.1"
	defaultIssuer  = "https://kubernetes.default.svc.cluster.local"
	loopback       = "127.0.0.1"

	unguardedFlag = "--disable-admission-plugins=MutatingAdmissionWebhook,ValidatingAdmissionWebhook,MutatingAdmissionPolicy,ValidatingAdmissionPolicy"
	// These two are the flags of Launch.LowMemory. The controller-manager needs one controller, and this one caches little.
	noCacheFlag       = "--watch-cache=false"
	oneControllerFlag = "--controllers=clusterrole-aggregation-controller"

	aggregatorName    = "berth-aggregator"
	kubeletClientName = "berth:kubelet-client"
)

// InClusterNames are the names by which pods know the apiserver. The front's certificate carries them.
func InClusterNames() []string {
	return []string{AdvertiseAddress, serviceAddress, "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"}
}

// Plane is one slot of a cluster's control plane.
type Plane struct {
	Files
	Identity *Identity
	Group    *process.Group
	Network  *netns.Tenant
	// StoreSocket is kine's. Its directory is shown to the apiserver, and must outlast a restart of the daemon.
	StoreSocket string

	// issued is one of the members' certificates.
	issued *pki.Pair
}

// Idle returns the other slot, which has the same store, network and cgroup.
func (p *Plane) Idle() Plane {
	other := *p
	if other.Slot = "a"; p.Slot == "a" {
		other.Slot = "b"
	}
	return other
}

// EgressSocket is where the apiserver asks the daemon for a way to a node.
func (p *Plane) EgressSocket() string {
	return filepath.Join(filepath.Dir(p.StoreSocket), "nodes.sock")
}

// Launch is what a member's start depends on besides the plane.
type Launch struct {
	// Programs is the directory of the Kubernetes version.
	Programs string
	Limits   process.Limits
	// SaveMemory trades the members' speed for a smaller heap.
	SaveMemory bool
	// Issuer and Audiences go into ServiceAccount tokens. Both may be empty.
	Issuer    string
	Audiences []string
	Settings  Settings
	// Unguarded turns off the admission webhooks and policies that a tenant can add.
	Unguarded bool
	// LowMemory leaves out the caches that hold every object: the apiserver's, and those of the controllers.
	LowMemory bool
}

// port is fixed, since each cluster has a namespace to itself. Slot b has its own so that both can run.
func (f Files) port(member Member) int {
	port := map[Member]int{APIServer: 6443, ControllerManager: 10257, Scheduler: 10259}[member]
	if f.Slot == "b" {
		port += 100
	}
	return port
}

func (f Files) portFlag(member Member) string { return fmt.Sprint("--secure-port=", f.port(member)) }

// host is where a member listens. Only the apiserver can be reached from outside the namespace.
func (p *Plane) host(member Member) string {
	if member == APIServer {
		return p.Network.Address.String()
	}
	return loopback
}

func (p *Plane) address(member Member) string {
	return net.JoinHostPort(p.host(member), strconv.Itoa(p.port(member)))
}

// Adopt returns a member that outlived the previous daemon, or nil. The plane needs no network yet.
// One that was started unguarded or with low memory must not pass for an ordinary one, so it is ended instead.
func (p *Plane) Adopt(member Member) (*process.Process, error) {
	partial := false
	found, err := process.Adopt(p.Group, p.User, func(args []string) bool {
		partial = slices.Contains(args, unguardedFlag) || slices.Contains(args, noCacheFlag) || slices.Contains(args, oneControllerFlag)
		return slices.Contains(args, p.portFlag(member))
	})
	if found != nil && partial {
		return nil, found.Stop(syscall.SIGKILL, 0)
	}
	return found, err
}

// Start runs a member as a process of its own. Verify and WriteSlot come first.
func (p *Plane) Start(member Member, launch Launch) (*process.Process, error) {
	// A program that is all members in one goes by the name that it is called by.
	name := filepath.Join(launch.Programs, string(member))
	program, err := filepath.EvalSymlinks(name)
	if err != nil {
		return nil, fmt.Errorf("find %s: %w", member, err)
	}
	mounts := []process.Mount{{Source: program, Target: name}, {Source: p.identityFile("")}, {Source: p.slotFile("")}}
	if member == APIServer {
		if err := p.writeKubeletClient(); err != nil {
			return nil, err
		}
		mounts = append(mounts, process.Mount{Source: filepath.Dir(p.StoreSocket)}, process.Mount{Source: filepath.Dir(p.Log(Audit)), Writable: true})
	}
	return process.Start(process.Spec{
		Args:     append([]string{name}, p.flags(member, launch)...),
		Env:      launch.environment(member),
		User:     p.User,
		Hostname: "berth-" + p.Identity.Instance + "-" + p.Slot, // it names the apiserver's lease
		Group:    p.Group,
		Network:  p.Network.Namespace,
		Mounts:   mounts,
		Log:      p.Log(member),
	})
}

// StartHosted runs a controller-manager or a scheduler inside the apiserver that has a process id. It returns nil if that cannot.
func (p *Plane) StartHosted(member Member, apiServer int, launch Launch) (*hosting.Member, error) {
	log, err := os.OpenFile(p.Log(member), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open the log: %w", err)
	}
	defer log.Close()
	// The gates are the process's, which has set them already.
	launch.Settings.FeatureGates = nil
	return hosting.Attach(apiServer, hosting.Request{Member: string(member), Args: p.flags(member, launch)}, log)
}

func (p *Plane) flags(member Member, launch Launch) []string {
	flags := []string{
		p.portFlag(member), "--bind-address=" + p.host(member), fmt.Sprint("--profiling=", member == APIServer),
		"--tls-cert-file=" + p.slotFile(servingFile), "--tls-private-key-file=" + p.slotFile(servingFile),
	}
	switch member {
	case APIServer:
		if flags = append(flags, p.apiServerFlags(launch)...); launch.Unguarded {
			flags = append(flags, unguardedFlag)
		}
		if launch.LowMemory {
			flags = append(flags, noCacheFlag)
		}
	case ControllerManager:
		if flags = append(flags, p.controllerManagerFlags()...); launch.LowMemory {
			flags = append(flags, oneControllerFlag)
		}
	default:
		flags = append(flags, "--config="+p.slotFile(schedulerFile))
	}
	return append(flags, launch.Settings.flags(member)...)
}

func (p *Plane) apiServerFlags(launch Launch) []string {
	issuer, flags := cmp.Or(launch.Issuer, defaultIssuer), []string(nil)
	// The first issuer goes into new tokens, and those that pods have already stay valid.
	if published := launch.Settings.PublishedIssuer; published != "" {
		flags = []string{"--service-account-issuer=" + published}
	}
	return append(flags,
		"--etcd-servers=unix://"+p.StoreSocket,
		"--encryption-provider-config="+p.identityFile(encryptionFile),
		"--advertise-address="+AdvertiseAddress,
		"--endpoint-reconciler-type=none",
		// From 1.36 on, an apiserver would write its address to the store every 10 seconds, for peers that it does not have.
		"--feature-gates=UnknownVersionInteroperabilityProxy=false",
		"--service-cluster-ip-range="+ServiceRange,
		"--allow-privileged=true",
		"--enable-admission-plugins=NodeRestriction",
		"--authorization-mode=Node,RBAC",
		"--anonymous-auth=false",
		"--client-ca-file="+p.identityFile(clientCAFile),
		"--requestheader-client-ca-file="+p.identityFile(frontProxyCAFile),
		"--requestheader-allowed-names="+p.Identity.FrontProxyCA.Cert.Subject.CommonName+","+aggregatorName,
		"--requestheader-username-headers="+UserHeader,
		"--requestheader-group-headers="+GroupHeader,
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
		"--proxy-client-cert-file="+p.slotFile(aggregatorFile),
		"--proxy-client-key-file="+p.slotFile(aggregatorFile),
		"--kubelet-client-certificate="+p.slotFile(kubeletClientFile),
		"--kubelet-client-key="+p.slotFile(kubeletClientFile),
		"--kubelet-certificate-authority="+p.identityFile(clientCAFile),
		// The daemon picks a node's link by the node's name, or by the range that a pod's address is in.
		"--egress-selector-config-file="+p.slotFile(egressFile),
		// A kubelet that is dialled by address gets no server name, and then shows the certificate that it started with.
		"--kubelet-preferred-address-types=Hostname",
		"--enable-aggregator-routing=true",
		"--service-account-issuer="+issuer,
		// By default it would name the apiserver's own port, which no pod can reach.
		"--service-account-jwks-uri="+defaultIssuer+"/openid/v1/jwks",
		"--api-audiences="+cmp.Or(strings.Join(launch.Audiences, ","), issuer),
		"--service-account-key-file="+p.identityFile(serviceAccountFile),
		"--service-account-signing-key-file="+p.identityFile(serviceAccountFile),
		"--audit-policy-file="+p.slotFile(auditPolicyFile),
		"--audit-log-path="+p.Log(Audit),
		"--audit-log-maxsize=100",
		"--audit-log-maxbackup=1",
		// It then ends each watch between two events, and its client goes on from the last.
		"--shutdown-watch-termination-grace-period=2s",
	)
}

func (p *Plane) controllerManagerFlags() []string {
	return []string{
		"--kubeconfig=" + p.slotFile(kubeconfigFile(ControllerManager)),
		// There is only one, and with an election it would exit whenever the store was away.
		"--leader-elect=false",
		// It exits if it cannot make an account for a controller, which a tenant's webhook or a pause of the store
		// can cause. It holds the signing keys anyway, so its own certificate has every right.
		"--use-service-account-credentials=false",
		"--service-account-private-key-file=" + p.identityFile(serviceAccountFile),
		"--root-ca-file=" + p.identityFile(serverCAFile),
		"--cluster-signing-cert-file=" + p.identityFile(clientCAFile),
		"--cluster-signing-key-file=" + p.identityFile(clientCAKeyFile),
		"--flex-volume-plugin-dir=/tmp/flexvolume",
	}
}

// environment tunes a member's Go runtime, which cannot see its cgroup. The built-in apiserver sets its own GOGC.
func (l Launch) environment(member Member) []string {
	// More threads than its quota only get it throttled. Huge pages would fill in the memory that its collector has given back.
	settings := []string{fmt.Sprint("GOMAXPROCS=", min(runtime.NumCPU(), max(2, int(math.Ceil(l.Limits.CPUs))))), "GODEBUG=memprofilerate=0,disablethp=1"}
	growth := 50
	if member == APIServer {
		// It trades memory for speed while it is busy, and CollectGarbage takes that back.
		settings, growth = append(settings, hosting.Variable+"=1", fmt.Sprint("GOMEMLIMIT=", l.Limits.Memory*2/3)), 200
	}
	if l.SaveMemory {
		// What an apiserver keeps lies scattered among the garbage of its start, so only collecting then makes it small.
		growth = 30
	}
	return append(settings, fmt.Sprint("GOGC=", growth))
}

// CollectGarbage has the apiserver run its collector, which a heap profile is the only way to ask for. The runtime keeps
// as much memory as was in use when a collection began, so it takes a second one to give the garbage's share back.
func (a *Access) CollectGarbage(ctx context.Context) error {
	for range 2 {
		if err := a.client.Discovery().RESTClient().Get().AbsPath("/debug/pprof/heap").Param("gc", "1").Do(ctx).Error(); err != nil {
			return fmt.Errorf("ask the apiserver to collect its garbage: %w", err)
		}
	}
	return nil
}

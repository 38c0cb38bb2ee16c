// Package view watches the objects of a cluster that its nodes depend on, and keeps only what the decisions need of each.
package view

import (
	"context"
	"slices"

	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/components/kube"
)

// View is the cluster at one moment.
type View struct {
	Nodes     map[string]Node
	Pods      []scaling.Pod
	Workloads []scaling.Workload
	// Overhead is what the DaemonSets take on every node.
	Overhead     scaling.Size
	Volumes      []Volume
	LocalVolumes []LocalVolume
	// Users has the pods that use each of Volumes, by its handle.
	Users    map[string][]scaling.Pod
	Requests []Request
	// StaleNodes are those that package inventory has taken out of Nodes, because they must be created again.
	StaleNodes []Node
}

// Watcher keeps a View current. It is safe for concurrent use.
type Watcher struct {
	nodes                           *informer.Cache[Node]
	pods                            *informer.Cache[pod]
	deployments, statefulSets, jobs *informer.Cache[workload]
	daemonSets                      *informer.Cache[scaling.Size]
	volumes                         *informer.Cache[anyVolume]
	requests                        *informer.Cache[Request]
}

// Watch watches a cluster until ctx ends. changed must not block.
func Watch(ctx context.Context, client kubernetes.Interface, changed func()) *Watcher {
	core, apps := client.CoreV1(), client.AppsV1()
	return &Watcher{
		nodes:        informer.Start(ctx, core.Nodes(), reduceNode, changed),
		pods:         informer.Start(ctx, core.Pods(""), reducePod, changed),
		deployments:  informer.Start(ctx, apps.Deployments(""), reduceDeployment, changed),
		statefulSets: informer.Start(ctx, apps.StatefulSets(""), reduceStatefulSet, changed),
		jobs:         informer.Start(ctx, client.BatchV1().Jobs(""), reduceJob, changed),
		daemonSets:   informer.Start(ctx, apps.DaemonSets(""), reduceDaemonSet, changed),
		volumes:      informer.Start(ctx, core.PersistentVolumes(), reduceVolume, changed),
		requests:     informer.Start(ctx, core.PersistentVolumeClaims(""), reduceRequest, changed),
	}
}

// View returns the cluster as it is now. A list that cannot be read is an error, never an empty one.
func (w *Watcher) View() (*View, error) {
	var err error
	v := &View{Nodes: map[string]Node{}, Users: map[string][]scaling.Pod{}, Requests: w.requests.List(&err)}
	for _, node := range w.nodes.List(&err) {
		v.Nodes[node.Name] = node
	}
	for _, size := range w.daemonSets.List(&err) {
		v.Overhead = v.Overhead.Plus(size)
	}
	requests := map[string]Request{}
	for _, request := range v.Requests {
		if request.Provisioner == kube.LocalProvisioner {
			requests[request.Namespace+"/"+request.Name] = request
		}
	}
	handles := v.addVolumes(w.volumes.List(&err))
	for _, each := range slices.Concat(w.deployments.List(&err), w.statefulSets.List(&err), w.jobs.List(&err)) {
		v.Workloads = append(v.Workloads, each.with(requests))
	}
	for _, p := range w.pods.List(&err) {
		pod := p.with(requests)
		for _, claim := range p.claims {
			if handle, ours := handles[p.Namespace+"/"+claim]; ours {
				pod.Mounts = true
				v.Users[handle] = append(v.Users[handle], pod)
			}
		}
		v.Pods = append(v.Pods, pod)
	}
	if err != nil {
		return nil, err
	}
	return v, nil
}

// addVolumes returns the handle of each claim that is bound to a volume on the appliance, by namespace/name.
func (v *View) addVolumes(all []anyVolume) map[string]string {
	byName := map[string]string{}
	for _, each := range all {
		if each.local != nil {
			v.LocalVolumes = append(v.LocalVolumes, *each.local)
		} else {
			v.Volumes, byName[each.appliance.Name] = append(v.Volumes, *each.appliance), each.appliance.Handle
		}
	}
	handles := map[string]string{}
	for _, request := range v.Requests {
		// A claim can name any volume, and has a capacity only once that is bound to it.
		if handle, ours := byName[request.Volume]; ours && request.Capacity > 0 {
			handles[request.Namespace+"/"+request.Name] = handle
		}
	}
	return handles
}

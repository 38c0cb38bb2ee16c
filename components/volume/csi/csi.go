//go:build linux

// Package csi is the node's half of Berth's CSI driver, which the agent serves to its kubelet.
//
// Nothing is attached or staged beforehand: publishing a volume attaches it if need be, and the appliance decides whether this
// node may have it. So a pod never inherits a device that has failed under an earlier one.
package csi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/berth/berth/internal/accept"
)

// Plugin answers the kubelet.
type Plugin struct {
	spec.UnimplementedNodeServer
	Driver, Node string
	Mounts       Mounts
	// turns has a channel with room for one for each volume.
	turns sync.Map
}

// Serve listens in the kubelet's directory of plugins until ctx ends. The kubelet finds the socket by itself.
func (p *Plugin) Serve(ctx context.Context, pluginsDir string) error {
	if err := os.MkdirAll(pluginsDir, 0o750); err != nil {
		return err
	}
	listener, err := accept.ListenUnix(filepath.Join(pluginsDir, p.Driver+".sock"), 0)
	if err != nil {
		return fmt.Errorf("open the volume driver's socket: %w", err)
	}
	server := grpc.NewServer()
	spec.RegisterNodeServer(server, p)
	registration.RegisterRegistrationServer(server, registrar{driver: p.Driver})
	go func() { _ = server.Serve(listener) }()
	context.AfterFunc(ctx, server.Stop)
	return nil
}

type registrar struct {
	registration.UnimplementedRegistrationServer
	driver string
}

func (r registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: r.driver, SupportedVersions: []string{"1.0.0"}}, nil
}

// NotifyRegistrationStatus has nothing to do: the kubelet logs a failure and tries again.
func (registrar) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return new(registration.RegistrationStatusResponse), nil
}

// NodeGetInfo implements CSI.
func (p *Plugin) NodeGetInfo(context.Context, *spec.NodeGetInfoRequest) (*spec.NodeGetInfoResponse, error) {
	return &spec.NodeGetInfoResponse{NodeId: p.Node}, nil
}

// NodeGetCapabilities implements CSI.
func (p *Plugin) NodeGetCapabilities(context.Context, *spec.NodeGetCapabilitiesRequest) (*spec.NodeGetCapabilitiesResponse, error) {
	answer := new(spec.NodeGetCapabilitiesResponse)
	for _, kind := range []spec.NodeServiceCapability_RPC_Type{
		spec.NodeServiceCapability_RPC_GET_VOLUME_STATS, spec.NodeServiceCapability_RPC_EXPAND_VOLUME, spec.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	} {
		rpc := &spec.NodeServiceCapability_Rpc{Rpc: &spec.NodeServiceCapability_RPC{Type: kind}}
		answer.Capabilities = append(answer.Capabilities, &spec.NodeServiceCapability{Type: rpc})
	}
	return answer, nil
}

// inTurn keeps the calls for one volume apart. One that waits for the appliance may outlast the kubelet's patience.
func (p *Plugin) inTurn(ctx context.Context, volume string, do func() error) error {
	stored, _ := p.turns.LoadOrStore(volume, make(chan struct{}, 1))
	turn := stored.(chan struct{})
	select {
	case turn <- struct{}{}:
	case <-ctx.Done():
		return status.Error(codes.Aborted, "an earlier operation on the volume is still waiting for the appliance")
	}
	defer func() { <-turn }()
	switch err := do(); {
	case err == nil:
		return nil
	case errors.Is(err, errGrowsAtMount):
		return status.Error(codes.FailedPrecondition, err.Error())
	default:
		// After this code the kubelet takes the outcome as unknown, so it calls again or unpublishes.
		return status.Error(codes.Unavailable, err.Error())
	}
}

// NodePublishVolume implements CSI.
func (p *Plugin) NodePublishVolume(ctx context.Context, r *spec.NodePublishVolumeRequest) (*spec.NodePublishVolumeResponse, error) {
	const prefix = "csi.storage.k8s.io/pod."
	about := r.GetVolumeContext()
	mount := Mount{
		Volume: r.GetVolumeId(), Target: r.GetTargetPath(), Block: r.GetVolumeCapability().GetBlock() != nil,
		Pod: Pod{Namespace: about[prefix+"namespace"], Name: about[prefix+"name"], UID: about[prefix+"uid"]},
	}
	return new(spec.NodePublishVolumeResponse), p.inTurn(ctx, mount.Volume, func() error {
		return p.Mounts.add(ctx, mount, r.GetVolumeCapability().GetMount().GetMountFlags(), r.GetReadonly())
	})
}

// NodeUnpublishVolume implements CSI.
func (p *Plugin) NodeUnpublishVolume(ctx context.Context, r *spec.NodeUnpublishVolumeRequest) (*spec.NodeUnpublishVolumeResponse, error) {
	return new(spec.NodeUnpublishVolumeResponse), p.inTurn(ctx, r.GetVolumeId(), func() error { return p.Mounts.remove(r.GetTargetPath()) })
}

// NodeExpandVolume implements CSI.
func (p *Plugin) NodeExpandVolume(ctx context.Context, r *spec.NodeExpandVolumeRequest) (*spec.NodeExpandVolumeResponse, error) {
	answer := new(spec.NodeExpandVolumeResponse)
	return answer, p.inTurn(ctx, r.GetVolumeId(), func() (err error) {
		answer.CapacityBytes, err = p.Mounts.grow(ctx, r.GetVolumeId())
		return err
	})
}

// NodeGetVolumeStats implements CSI. It needs no I/O, so it also answers while the appliance is away.
func (p *Plugin) NodeGetVolumeStats(ctx context.Context, r *spec.NodeGetVolumeStatsRequest) (*spec.NodeGetVolumeStatsResponse, error) {
	mount, found := p.Mounts.read(r.GetVolumePath())
	if !found {
		return nil, status.Error(codes.NotFound, "no volume is published there")
	}
	if mount.Block {
		now, err := p.Mounts.Devices.Status(ctx, mount.Session)
		return &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{{Unit: spec.VolumeUsage_BYTES, Total: now.Size}}}, err
	}
	var fs unix.Statfs_t
	err := unix.Statfs(mount.Target, &fs)
	return &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{
		{Unit: spec.VolumeUsage_BYTES, Total: int64(fs.Blocks) * fs.Bsize, Used: int64(fs.Blocks-fs.Bfree) * fs.Bsize, Available: int64(fs.Bavail) * fs.Bsize},
		{Unit: spec.VolumeUsage_INODES, Total: int64(fs.Files), Used: int64(fs.Files - fs.Ffree), Available: int64(fs.Ffree)},
	}}, err
}

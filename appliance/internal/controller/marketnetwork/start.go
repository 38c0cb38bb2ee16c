package marketnetwork

import (
	"context"
	cryptorand "crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"syscall"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/tcpmss"
)

// The markets' ports are below those that appliances allocate and those that the kernel gives to outgoing connections.
const (
	firstPort = 19000
	portCount = 1000
)

// start starts a market's services unless they run.
func (r *Reconciler) start(ctx context.Context, network *api.MarketNetwork) (err error) {
	if r.Services.Running(network) {
		return nil
	}
	r.Services.Stop(network.Name) // an earlier market of this name
	if err := r.Vault.Check(ctx); err != nil {
		return fmt.Errorf("the vault is not ready: %w", err)
	}
	var listener net.Listener
	if network.Status.InstanceID == "" {
		listener, err = r.allocate(ctx, network)
	} else {
		listener, err = listen(network, network.Status.Port)
	}
	if err != nil {
		return err
	}
	return r.Services.Start(ctx, network, listener, !isProvisioned(network))
}

func listen(network *api.MarketNetwork, port int32) (net.Listener, error) {
	listener, err := tcpmss.Listen(net.JoinHostPort(network.Spec.BindAddress, strconv.Itoa(int(port))))
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("open the market's port: %w; stop the program that has it", err)
	} else if err != nil {
		return nil, fmt.Errorf("open the market's port: %w; bindAddress must be an address of this machine", err)
	}
	return listener, nil
}

// allocate opens a free port for a new market, and stores that and a new instance id in the status.
func (r *Reconciler) allocate(ctx context.Context, network *api.MarketNetwork) (net.Listener, error) {
	r.allocating.Lock()
	defer r.allocating.Unlock()
	var others api.MarketNetworkList
	if err := r.Objects.List(ctx, &others); err != nil {
		return nil, fmt.Errorf("list the local markets: %w", err)
	}
	// A random order makes it unlikely to take the port of another appliance's market while that is stopped.
	for _, offset := range rand.Perm(portCount) {
		port := int32(firstPort + offset)
		if slices.ContainsFunc(others.Items, func(other api.MarketNetwork) bool { return other.Status.Port == port }) {
			continue
		}
		listener, err := listen(network, port)
		if errors.Is(err, syscall.EADDRINUSE) {
			continue
		} else if err != nil {
			return nil, err
		}
		var id [8]byte
		cryptorand.Read(id[:])
		status := &network.Status
		status.InstanceID, status.Port, status.Phase, status.Message = hex.EncodeToString(id[:]), port, api.NetworkPending, "starting the services"
		if err := r.Objects.Status().Update(ctx, network); err != nil {
			_ = listener.Close()
			return nil, fmt.Errorf("update the status: %w", err)
		}
		return listener, nil
	}
	return nil, fmt.Errorf("every port from %d to %d is taken: free one", firstPort, firstPort+portCount-1)
}

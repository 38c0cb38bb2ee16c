package api

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// SshGateway runs each SSH connection in a fresh VM, rented as the account that logged in. Deleting it releases those VMs.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="URL",type=string,JSONPath=".status.listeners[0].url"
// +kubebuilder:printcolumn:name="Message",type=string,JSONPath=".status.message"
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
type SshGateway struct { //nolint:revive,staticcheck // the protocol spells the kind so
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec SSHGatewaySpec `json:"spec"`
	// +optional
	Status GatewayStatus `json:"status,omitzero"`
}

// SshGatewayList is a list of SSH gateways.
//
// +kubebuilder:object:root=true
type SshGatewayList struct { //nolint:revive,staticcheck // the kind's name decides it
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []SshGateway `json:"items"`
}

// SSHGatewaySpec is what is wanted of an SSH gateway.
type SSHGatewaySpec struct {
	// Gateway names the Gateway, in the same namespace, whose accounts, grants and quotas count. That cannot have the profile requester.
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="an SshGateway's gateway cannot change"
	Gateway string `json:"gateway"`
	// Listen is a HOST:PORT.
	// +kubebuilder:default=":2222"
	// +kubebuilder:validation:MaxLength=64
	// +optional
	Listen string `json:"listen,omitempty"`
	// Suspend rents no new VM. Sessions that exist go on.
	// +optional
	Suspend bool `json:"suspend,omitempty"`
	// Stopped closes the port and ends the connections. Its VMs are kept until it runs again or their hour ends. It shows Pending.
	// +optional
	Stopped bool `json:"stopped,omitempty"`
	// Size is the size of each VM. What is left out is a ComputeContract's default.
	// +optional
	Size NodeSize `json:"size,omitzero"`
	// MaxAccounts is how many accounts may have VMs at a time. The default is 64, and -1 means no limit.
	// +optional
	MaxAccounts Cap `json:"maxAccounts,omitempty"`
	// IdleTimeout is how long a named session is kept without a connection. Unset means 5m.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="duration(self) >= duration('1s')",message="expected a duration of at least 1s, such as 5m"
	// +optional
	IdleTimeout *metav1.Duration `json:"idleTimeout,omitempty"`
}

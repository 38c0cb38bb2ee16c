package firstboot

import "github.com/berth/berth/appliance/config"

// firstDefaults and firstConfig are a stored format: the configuration as the first release serialised it. They never change.
const firstDefaults = `{
	"spares": 1, "kubernetes": {"version": "1.34.3", "releaseURL": "https://dl.k8s.io/release"},
	"postgres": {"maxConnections": 200, "clusterConnections": 4}, "certificates": {"lifetime": "720h"},
	"limits": {"memory": "2Gi", "cpus": 2, "processes": 512, "storage": "256Mi", "writeRate": "8Mi", "startTime": "3m", "keepFree": "64Mi"},
	"nodes": {"max": 10, "podsPerNode": 8, "hold": "2m", "lifetime": "24h", "bidderPause": "2m",
		"smallest": {"cpus": 1, "memory": "2Gi", "disk": "20Gi"}, "shared": {"cpus": 4, "memory": "16Gi", "disk": "100Gi"}}}`

type firstConfig struct {
	Listen      string   `json:"listen,omitempty"`
	PublicNames []string `json:"publicNames,omitempty"`
	Clusters    []struct {
		Name       string          `json:"name"`
		Version    string          `json:"version,omitempty"`
		Owner      string          `json:"owner,omitempty"`
		SleepAfter config.Duration `json:"sleepAfter,omitzero"`
		MinNodes   int             `json:"minNodes,omitempty"`
		Vault      bool            `json:"vault,omitempty"`
	} `json:"clusters,omitempty"`
	Spares     int `json:"spares"`
	Kubernetes struct {
		Version    string            `json:"version"`
		Paths      map[string]string `json:"paths,omitempty"`
		ReleaseURL string            `json:"releaseURL"`
	} `json:"kubernetes"`
	Postgres struct {
		URL                string `json:"url,omitempty"`
		Path               string `json:"path,omitempty"`
		MaxConnections     int    `json:"maxConnections"`
		ClusterConnections int    `json:"clusterConnections"`
	} `json:"postgres"`
	Vault struct {
		KeyFile string `json:"keyFile,omitempty"`
		OpenBao struct {
			Address   string `json:"address,omitempty"`
			TokenFile string `json:"tokenFile,omitempty"`
			CAFile    string `json:"caFile,omitempty"`
			Mount     string `json:"mount,omitempty"`
		} `json:"openbao,omitzero"`
		Program string `json:"program,omitempty"`
	} `json:"vault,omitzero"`
	Group struct {
		Name        string `json:"name,omitempty"`
		Address     string `json:"address,omitempty"`
		MaxClusters *int   `json:"maxClusters,omitempty"`
	} `json:"group,omitzero"`
	Network struct {
		Range string   `json:"range,omitempty"`
		Ports string   `json:"ports,omitempty"`
		Bind  string   `json:"bind,omitempty"`
		Allow []string `json:"allow,omitempty"`
	} `json:"network,omitzero"`
	Limits struct {
		Memory     config.Bytes    `json:"memory"`
		CPUs       float64         `json:"cpus"`
		Processes  int             `json:"processes"`
		Storage    config.Bytes    `json:"storage"`
		WriteRate  config.Bytes    `json:"writeRate"`
		StartTime  config.Duration `json:"startTime"`
		KeepFree   config.Bytes    `json:"keepFree"`
		SaveMemory bool            `json:"saveMemory,omitempty"`
	} `json:"limits"`
	Certificates struct {
		Lifetime config.Duration `json:"lifetime"`
	} `json:"certificates"`
	Nodes struct {
		Max         int                 `json:"max"`
		PodsPerNode int                 `json:"podsPerNode"`
		Hold        config.Duration     `json:"hold"`
		Smallest    firstSize           `json:"smallest"`
		Shared      firstSize           `json:"shared"`
		Lifetime    config.Duration     `json:"lifetime"`
		BootTimeout config.Duration     `json:"bootTimeout,omitzero"`
		BidderPause config.Duration     `json:"bidderPause"`
		Policy      string              `json:"policy,omitempty"`
		PolicyArgs  map[string]string   `json:"policyArgs,omitempty"`
		UserData    string              `json:"userData,omitempty"`
		Mirrors     map[string][]string `json:"mirrors,omitempty"`
		Downloads   struct {
			Dir   string            `json:"dir,omitempty"`
			Base  string            `json:"base,omitempty"`
			Agent map[string]string `json:"agent,omitempty"`
		} `json:"downloads,omitzero"`
	} `json:"nodes"`
	Links struct {
		Port       int           `json:"port,omitempty"`
		Addresses  []string      `json:"addresses,omitempty"`
		Relay      string        `json:"relay,omitempty"`
		Peers      []string      `json:"peers,omitempty"`
		Dispatcher firstEndpoint `json:"dispatcher,omitzero"`
	} `json:"links,omitzero"`
	Market struct {
		Bidder *struct {
			firstParty
			Sell struct {
				firstShare
				CPUOvercommit float64         `json:"cpuOvercommit,omitempty"`
				MaxDisk       config.Bytes    `json:"maxDisk,omitempty"`
				PerRequester  firstShare      `json:"perRequester,omitzero"`
				MaxGuests     int             `json:"maxGuests,omitempty"`
				MaxBids       int             `json:"maxBids,omitempty"`
				MaxLifetime   config.Duration `json:"maxLifetime,omitzero"`
				BandwidthMbit int             `json:"bandwidthMbit,omitempty"`
				AllowMail     bool            `json:"allowMail,omitempty"`
				Image         struct {
					URL    string `json:"url"`
					SHA256 string `json:"sha256"`
				} `json:"image,omitzero"`
			} `json:"sell,omitzero"`
		} `json:"bidder,omitempty"`
		Requester *firstParty       `json:"requester,omitempty"`
		PLCURL    string            `json:"plcUrl,omitempty"`
		Relays    []string          `json:"relays,omitempty"`
		CAFile    string            `json:"caFile,omitempty"`
		Hosts     map[string]string `json:"hosts,omitempty"`
	} `json:"market,omitzero"`
	SharedPort firstEndpoint `json:"sharedPort,omitzero"`
	Gateway    *struct {
		Operator   string          `json:"operator"`
		Policy     string          `json:"policy,omitempty"`
		Admit      []string        `json:"admit,omitempty"`
		Endpoint   firstEndpoint   `json:"endpoint,omitzero"`
		Bidders    []string        `json:"bidders,omitempty"`
		SleepAfter config.Duration `json:"sleepAfter,omitzero"`
		Quota      struct {
			Accounts           int          `json:"accounts,omitempty"`
			ClustersPerAccount int          `json:"clustersPerAccount,omitempty"`
			StoredPerAccount   config.Bytes `json:"storedPerAccount,omitempty"`
		} `json:"quota,omitzero"`
		Suspend bool `json:"suspend,omitempty"`
		SSH     *struct {
			Listen string `json:"listen"`
			firstShare
		} `json:"ssh,omitempty"`
	} `json:"gateway,omitempty"`
	Backups []struct {
		Name       string          `json:"name"`
		Every      config.Duration `json:"every"`
		Keep       int             `json:"keep"`
		Clusters   []string        `json:"clusters,omitempty"`
		Recipients []string        `json:"recipients,omitempty"`
		Directory  string          `json:"directory,omitempty"`
		S3         struct {
			Endpoint        string `json:"endpoint,omitempty"`
			Region          string `json:"region,omitempty"`
			Bucket          string `json:"bucket,omitempty"`
			Prefix          string `json:"prefix,omitempty"`
			AccessKey       string `json:"accessKey,omitempty"`
			SecretKey       string `json:"secretKey,omitempty"`
			CredentialsFile string `json:"credentialsFile,omitempty"`
			CAFile          string `json:"caFile,omitempty"`
		} `json:"s3,omitzero"`
	} `json:"backups,omitempty"`
	DataDisk          firstDisk `json:"dataDisk,omitzero"`
	Install           firstDisk `json:"install,omitzero"`
	EncryptData       bool      `json:"encryptData,omitempty"`
	UpdateKeys        []string  `json:"updateKeys,omitempty"`
	Hostname          string    `json:"hostname,omitempty"`
	FQDN              string    `json:"fqdn,omitempty"`
	SSHAuthorizedKeys []string  `json:"ssh_authorized_keys,omitempty"`
	NTP               struct {
		Enabled *bool    `json:"enabled,omitempty"`
		Servers []string `json:"servers,omitempty"`
		Pools   []string `json:"pools,omitempty"`
	} `json:"ntp,omitzero"`
}

type firstSize struct {
	CPUs   int          `json:"cpus"`
	Memory config.Bytes `json:"memory"`
	Disk   config.Bytes `json:"disk"`
}

type firstShare struct {
	CPUs   int          `json:"cpus,omitempty"`
	Memory config.Bytes `json:"memory,omitempty"`
}

type firstDisk struct {
	Device string `json:"device,omitempty"`
	Wipe   bool   `json:"wipe,omitempty"`
}

type firstEndpoint struct {
	URL           string `json:"url,omitempty"`
	Listen        string `json:"listen,omitempty"`
	CertFile      string `json:"certFile,omitempty"`
	KeyFile       string `json:"keyFile,omitempty"`
	ACMEDirectory string `json:"acmeDirectory,omitempty"`
	Dispatcher    bool   `json:"dispatcher,omitempty"`
	SharedPort    bool   `json:"sharedPort,omitempty"`
}

type firstParty struct {
	Handle     string            `json:"handle"`
	Password   string            `json:"password"`
	PDS        string            `json:"pds,omitempty"`
	Trust      []string          `json:"trust,omitempty"`
	Policy     string            `json:"policy,omitempty"`
	PolicyArgs map[string]string `json:"policyArgs,omitempty"`
	Comms      string            `json:"comms,omitempty"`
	Endpoint   firstEndpoint     `json:"endpoint,omitzero"`
	Suspend    bool              `json:"suspend,omitempty"`
}
